/* Prints the 20 likeliest tokens after those on the command line. See ../language-models.md. */
#include "Smol_c.h"

#include <stdio.h>
#include <stdlib.h>

static void check(const char *error) {
  if (error)
    fprintf(stderr, "%s\n", error), exit(1);
}

int main(int argc, char **argv) {
  Smol_model model;
  check(Smol_create(&model));
  check(Smol_set_dim(&model, "new", argc - 1));
  long *ids = Smol_arg_data(&model, 0);
  const float *scores = Smol_result_data(&model, 0);
  for (int i = 1; i < argc; i++)
    ids[i - 1] = atol(argv[i]);
  for (int count = 0; count < 20; count++) {
    check(Smol_run(&model));
    long best = 0, words = Smol_result_size(&model, 0, 2);
    for (long word = 1; word < words; word++)
      best = scores[word] > scores[best] ? word : best;
    printf("%ld\n", *ids = best);
    check(Smol_set_dim(&model, "new", 1));
  }
  Smol_destroy(&model);
}
