#include "driver.h"

#include "re2/re2.h"

static void work(size_t size) {
  for (const char *pattern : {"([A-Z][a-z]+) ([a-z]+)", "(\\w+)(an|te)\\b", "(\\d+)(.)"}) {
    RE2 compiled(pattern);
    re2::StringPiece text((char *)input, size), first, second;
    while (RE2::FindAndConsume(&text, compiled, &first, &second))
      note(first.size() * 31 + second.size());
  }
}
