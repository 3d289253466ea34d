#include "driver.h"

#include "cJSON.h"

static void work(size_t size) {
  for (int again = 0; again < 3; again++) {
    cJSON *tree = cJSON_ParseWithLength((char *)input, size);
    REQUIRE(tree && cJSON_PrintPreallocated(tree, (char *)packed, ROOM, 1));
    note_bytes(packed, strlen((char *)packed));
    cJSON_Delete(tree);
  }
}
