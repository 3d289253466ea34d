# make -f corpus.mk NAME=zlib, in the package's source, builds `driver` and its two inputs.
# Each package has its sources, its flags, the headers that its own build would make, and an input.
OPTIMISE = -O3 -march=native -w $(CFLAGS)

zlib := adler32.c compress.c crc32.c deflate.c inffast.c inflate.c inftrees.c trees.c uncompr.c zutil.c
zlib.input := text 400

zstd := lib/common/*.c lib/compress/*.c lib/decompress/*.c
zstd.flags := -DZSTD_DISABLE_ASM -DDYNAMIC_BMI2=0
zstd.input := text 1500

bzip2 := blocksort.c bzlib.c compress.c crctable.c decompress.c huffman.c randtable.c
bzip2.input := text 200

lz4 := lib/lz4.c lib/lz4hc.c
lz4.input := text 600

brotli := c/common/*.c c/dec/*.c c/enc/*.c
brotli.flags := -Ic/include
brotli.input := text 400

xz := $(addprefix src/liblzma/,check/check.c check/crc*_fast.c check/crc*_table.c lz/*.c \
	lzma/lzma*.c lzma/fastpos_table.c rangecoder/price_table.c common/*.c)
xz.except := %_mt.c %/outqueue.c %/hardware_cputhreads.c %/hardware_physmem.c %/lzip_decoder.c
xz.flags := $(addprefix -I,$(wildcard src/liblzma/*/) src/common) -DHAVE_STDBOOL_H -DHAVE_STDINT_H \
	-DHAVE_INTTYPES_H -DHAVE_LIMITS_H -DHAVE_STRING_H -DHAVE_CHECK_CRC32 -DHAVE_CHECK_CRC64 \
	-DHAVE_ENCODER_LZMA1 -DHAVE_ENCODER_LZMA2 -DHAVE_DECODER_LZMA1 -DHAVE_DECODER_LZMA2 \
	-DHAVE_MF_HC3 -DHAVE_MF_HC4 -DHAVE_MF_BT4 -DTUKLIB_FAST_UNALIGNED_ACCESS -DHAVE_VISIBILITY=0 \
	-U__PCLMUL__
xz.input := text 200

snappy := snappy.cc snappy-sinksource.cc snappy-stubs-internal.cc
snappy.flags := -DHAVE_BUILTIN_EXPECT -DHAVE_BUILTIN_CTZ -DHAVE_ATTRIBUTE_ALWAYS_INLINE -DNDEBUG
snappy.headers = sed 's/$${[A-Z_01]*}/1/' snappy-stubs-public.h.in > snappy-stubs-public.h
snappy.input := text 600

lua := src/*.c
lua.except := src/lua.c src/luac.c
lua.flags := -Isrc '-Dluai_makeseed(L)=1' '-Dl_randomizePivot()=0' '-DDEB_HOST_MULTIARCH=""'
lua.headers := touch src/lua5.4-deb-multiarch.h
lua.input := text 150

pcre2 := src/pcre2_*.c
pcre2.except := $(addprefix src/pcre2_,jit_match.c jit_misc.c jit_test.c dftables.c fuzzsupport.c \
	printint.c ucptables.c)
pcre2.flags := -Isrc -DHAVE_CONFIG_H -DPCRE2_CODE_UNIT_WIDTH=8 -DHAVE_MEMMOVE
pcre2.headers := cp src/config.h.generic src/config.h; cp src/pcre2.h.generic src/pcre2.h
pcre2.flags += -x c
pcre2 += src/pcre2_chartables.c.dist
pcre2.input := text 300

expat := $(addprefix expat/lib/,xmlparse.c xmlrole.c xmltok.c)
expat.flags := -Iexpat/lib -DXML_DTD -DXML_NS -DXML_CONTEXT_BYTES=1024 -DBYTEORDER=1234 -DHAVE_GETRANDOM
expat.headers := touch expat/lib/expat_config.h
expat.input := xml 1200

cjson := cJSON.c
cjson.input := json 500

yajl := src/*.c
yajl.flags := -Isrc -Iinclude
yajl.except := src/yajl_version.c
yajl.headers := mkdir include; ln -s ../src/api include/yajl
yajl.input := json 1000

libyaml := src/*.c
libyaml.flags := -Iinclude -DYAML_VERSION_MAJOR=0 -DYAML_VERSION_MINOR=2 -DYAML_VERSION_PATCH=5 \
	'-DYAML_VERSION_STRING="0.2.5"'
libyaml.input := json 500

giflib := dgif_lib.c egif_lib.c gif_hash.c gifalloc.c openbsd-reallocarray.c
giflib.input := picture 600

libwebp := src/dec/*.c src/dsp/*.c src/enc/*.c src/utils/*.c sharpyuv/*.c
libwebp.input := picture 400

openjpeg := $(addprefix src/lib/openjp2/,bio.c cio.c dwt.c event.c function_list.c ht_dec.c image.c \
	invert.c j2k.c jp2.c mct.c mqc.c openjpeg.c opj_clock.c opj_malloc.c pi.c sparse_array.c t1.c \
	t2.c tcd.c tgt.c thread.c)
openjpeg.flags := -Isrc/lib/openjp2 -DOPJ_HAVE_STDINT_H -DOPJ_HAVE_INTTYPES_H -DOPJ_HAVE_POSIX_MEMALIGN \
	'-DOPJ_PACKAGE_VERSION="2"' -DNDEBUG
openjpeg.headers := touch opj_config.h opj_config_private.h
openjpeg.input := picture 72

flac := src/libFLAC/*.c
flac.except := src/libFLAC/ogg% src/libFLAC/metadata%
flac.flags := -Iinclude -Isrc/libFLAC/include -DHAVE_STDINT_H -DHAVE_INTTYPES_H -DHAVE_LROUND \
	-DHAVE_FSEEKO -DHAVE_BSWAP16 -DHAVE_BSWAP32 -DFLAC__HAS_OGG=0 -DFLAC__NO_ASM -DNDEBUG \
	-DENABLE_64_BIT_WORDS=1 '-DPACKAGE_VERSION="1"'
flac.input := sound 400

opus := celt/*.c silk/*.c silk/float/*.c src/*.c
opus.except := %_demo.c src/opus_compare.c
opus.flags := -Iinclude -Icelt -Isilk -Isilk/float -DOPUS_BUILD -DVAR_ARRAYS -DHAVE_LRINTF
opus.input := sound 120

speex := libspeex/*.c
speex.except := libspeex/test% libspeex/kiss% libspeex/vorbis_psy.c
speex.flags := -Iinclude -DFLOATING_POINT -DVAR_ARRAYS -DUSE_SMALLFT -DEXPORT=
speex.headers = sed -e 's/@INCLUDE_STDINT@/\#include <stdint.h>/' -e 's/@SIZE\(..\)@/int\1_t/' \
	-e 's/@USIZE\(..\)@/uint\1_t/' include/speex/speex_config_types.h.in \
	> include/speex/speex_config_types.h
speex.input := sound 90

libgsm := src/*.c
libgsm.except := src/toast%
libgsm.flags := -Iinc -DSASR -DNDEBUG -DNeedFunctionPrototypes=1
libgsm.input := sound 400

kissfft := kiss_fft.c
kissfft.input := sound 400

libtommath := bn_*.c
libtommath.input := noise 10

mbedtls := $(addprefix library/,aes.c aesni.c arc4.c aria.c blowfish.c camellia.c ccm.c chacha20.c \
	chachapoly.c cipher.c cipher_wrap.c constant_time.c des.c gcm.c platform.c platform_util.c \
	poly1305.c sha256.c sha512.c)
mbedtls.flags := -Iinclude '-DMBEDTLS_CONFIG_FILE="driver_config.h"'
mbedtls.headers := printf '\#define MBEDTLS_%s_C\n' AES CHACHA20 CHACHAPOLY CIPHER GCM POLY1305 \
	SHA256 SHA512 > driver_config.h
mbedtls.input := noise 900

libtomcrypt := $(addprefix src/,hashes/sha3.c hashes/sha3_test.c hashes/blake2b.c hashes/sha1.c \
	ciphers/twofish/twofish.c misc/zeromem.c misc/crypt/crypt_argchk.c)
libtomcrypt.flags := -Isrc/headers -DLTC_NO_TEST
libtomcrypt.input := noise 1000

xxhash := xxhash.c
xxhash.input := noise 200

DRIVER := $(wildcard drivers/$(NAME).c*)
SOURCES := $(DRIVER) $(filter-out $($(NAME).except),$(sort $(wildcard $($(NAME)))))
COMPILER := $(if $(filter %.cc,$(DRIVER)),$(CXX),$(CC))

all: driver first.in

driver: $(SOURCES:=.o)
	$(COMPILER) $(OPTIMISE) $^ -lm -pthread -o $@

$(SOURCES:=.o): %.o: % | headers
	$(COMPILER) $(OPTIMISE) -I. $($(NAME).flags) -c $< -o $@

headers:
	$($(NAME).headers)
	touch $@

first.in:
	python3 drivers/inputs.py $($(NAME).input)
