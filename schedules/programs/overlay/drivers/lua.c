#include "driver.h"

#include "lauxlib.h"
#include "lualib.h"

/* It counts and sorts words, finds edit distances, and runs a sieve. */
static const char script[] =
    "local seen, words, sum = {}, {}, 0\n"
    "for word in (...):gmatch('%a+') do\n"
    "  if not seen[word] then words[#words + 1] = word end\n"
    "  seen[word] = (seen[word] or 0) + 1\n"
    "end\n"
    "table.sort(words, function(a, b) return seen[a] > seen[b] or seen[a] == seen[b] and a < b end)\n"
    "local function distance(a, b)\n"
    "  local row = {}\n"
    "  for j = 0, #b do row[j] = j end\n"
    "  for i = 1, #a do\n"
    "    local corner = row[0]\n"
    "    row[0] = i\n"
    "    for j = 1, #b do\n"
    "      local cost = a:byte(i) == b:byte(j) and 0 or 1\n"
    "      corner, row[j] = row[j], math.min(row[j] + 1, row[j - 1] + 1, corner + cost)\n"
    "    end\n"
    "  end\n"
    "  return row[#b]\n"
    "end\n"
    "for i = 2, math.min(#words, 1200) do sum = sum + distance(words[i - 1], words[i]) end\n"
    "local struck = {}\n"
    "for n = 1, #(...) // 2 do struck[n] = false end\n"
    "for n = 2, #struck do\n"
    "  if not struck[n] then\n"
    "    sum = sum + n % 7\n"
    "    for m = n * n, #struck, n do struck[m] = true end\n"
    "  end\n"
    "end\n"
    "return sum\n";

static void work(size_t size) {
  lua_State *lua = luaL_newstate();
  luaL_openlibs(lua);
  REQUIRE(luaL_loadstring(lua, script) == LUA_OK);
  lua_pushlstring(lua, (char *)input, size);
  REQUIRE(lua_pcall(lua, 1, 1, 0) == LUA_OK);
  note(lua_tointeger(lua, -1));
}
