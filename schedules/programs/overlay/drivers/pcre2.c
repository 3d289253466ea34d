#include "driver.h"

#include "pcre2.h"

static void work(size_t size) {
  const char *patterns[] = {"\\b(\\w+)\\s+\\1\\b", "[A-Z][a-z]+(?:, | )[a-z]{3,6}\\.", "(an|te|ro)+s"};
  for (int n = 0; n < 3; n++) {
    int error;
    PCRE2_SIZE at;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)patterns[n], -1, 0, &error, &at, NULL);
    REQUIRE(code);
    pcre2_match_data *found = pcre2_match_data_create_from_pattern(code, NULL);
    for (at = 0; pcre2_match(code, input, size, at, 0, found, NULL) > 0;)
      note(at = pcre2_get_ovector_pointer(found)[1]);
  }
}
