#include <assert.h>

static int least(int a, int b) { return a < b ? a : b; }

int distance(const char *a, int height, const char *b, int width) {
  int row[65];
  assert(width < 65);
  for (int j = 0; j <= width; j++)
    row[j] = j;
  for (int i = 0; i < height; i++) {
    int corner = row[0]++;
    for (int j = 1; j <= width; j++) {
      int best = least(least(row[j], row[j - 1]) + 1, corner + (a[i] != b[j - 1]));
      corner = row[j], row[j] = best;
    }
  }
  return row[width];
}

float weight(const char *text, int size) {
  float sum = 0;
  for (int i = 0; i < size; i++)
    sum += text[i] * 0.37f;
  return sum;
}

int unused(int x) { return 3 * x; }
