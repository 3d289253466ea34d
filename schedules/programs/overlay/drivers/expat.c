#include "driver.h"

#include "expat.h"

static void on_start(void *unused, const char *name, const char **attributes) {
  for (note(*name); *attributes; attributes++)
    note(**attributes);
}

static void on_end(void *unused, const char *name) { note(*name); }

static void on_text(void *unused, const char *text, int length) { note(length); }

static void work(size_t size) {
  for (int again = 0; again < 3; again++) {
    XML_Parser parser = XML_ParserCreate(NULL);
    XML_SetElementHandler(parser, on_start, on_end);
    XML_SetCharacterDataHandler(parser, on_text);
    REQUIRE(XML_Parse(parser, (char *)input, size, 1) == XML_STATUS_OK);
    XML_ParserFree(parser);
  }
}
