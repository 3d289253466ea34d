#include <stdio.h>

int distance(const char *a, int height, const char *b, int width);
float weight(const char *text, int size);

int main(int count, char **words) {
  char text[256] = {0};
  FILE *file = fopen(words[1], "r");
  if (!file)
    return perror(words[1]), 1;
  int size = fread(text, 1, sizeof text, file), edits = 0;
  double total = 0;
  for (int n = 0; n < 5000; n++) {
    edits += distance(text + n % 31, 40, text + n % 53, 60);
    total += weight(text, size - n % 5);
  }
  printf("%d %a\n", edits, total);
}
