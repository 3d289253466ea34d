CFLAGS = -O2

bench: main.o libwords.a
	$(CC) $(CFLAGS) main.o -L. -lwords -o $@

libwords.a: words.o
	$(AR) rcs $@ $^
