#include "driver.h"

#include "yaml.h"

static void work(size_t size) {
  yaml_parser_t parser;
  yaml_emitter_t emitter;
  size_t made;
  REQUIRE(yaml_parser_initialize(&parser) && yaml_emitter_initialize(&emitter));
  yaml_parser_set_input_string(&parser, input, size);
  yaml_emitter_set_output_string(&emitter, packed, ROOM, &made);
  for (int ended = 0; !ended;) {
    yaml_event_t event;
    REQUIRE(yaml_parser_parse(&parser, &event));
    ended = event.type == YAML_STREAM_END_EVENT;
    REQUIRE(yaml_emitter_emit(&emitter, &event));
  }
  note_bytes(packed, made);
}
