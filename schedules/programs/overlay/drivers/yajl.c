#include "driver.h"

#include "yajl/yajl_parse.h"

static int on_text(void *unused, const unsigned char *text, size_t size) { return note(size), 1; }

static int on_number(void *unused, const char *text, size_t size) { return note(*text), 1; }

static void work(size_t size) {
  yajl_callbacks calls = {.yajl_number = on_number, .yajl_string = on_text, .yajl_map_key = on_text};
  for (int again = 0; again < 8; again++) {
    yajl_handle parser = yajl_alloc(&calls, NULL, NULL);
    REQUIRE(!yajl_parse(parser, input, size) && !yajl_complete_parse(parser));
    yajl_free(parser);
  }
}
