/* The raw words that identify a CPU. ir/cpu.py reads them. */
#pragma once

#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#define RLENS_CPU_LEAVES 8

/* x86: four words (eax, ebx, ecx, edx) for each leaf below, and then XCR0.
 * ARM: two words each for HWCAP, HWCAP2 and MIDR. */
typedef uint32_t rlens_cpu_words[4 * RLENS_CPU_LEAVES + 1];

static inline void rlens_read_cpu(rlens_cpu_words words) {
  memset(words, 0, sizeof(rlens_cpu_words));
#if defined(__x86_64__)
  static const uint32_t leaves[RLENS_CPU_LEAVES][2] = {
      {0, 0},          {1, 0},          {7, 0},          {7, 1},
      {0x80000001, 0}, {0x80000002, 0}, {0x80000003, 0}, {0x80000004, 0}};
  for (int i = 0; i < RLENS_CPU_LEAVES; i++) {
    uint32_t *w = words + 4 * i;
    __get_cpuid_count(leaves[i][0], leaves[i][1], w, w + 1, w + 2, w + 3);
  }
  if (words[6] & bit_OSXSAVE)
    __asm__("xgetbv" : "=a"(words[4 * RLENS_CPU_LEAVES]) : "c"(0) : "edx");
#else
  uint64_t registers[] = {getauxval(AT_HWCAP), getauxval(AT_HWCAP2), 0};
  const uint64_t kernel_emulates_mrs = 1 << 11;
  if (registers[0] & kernel_emulates_mrs)
    __asm__("mrs %0, midr_el1" : "=r"(registers[2]));
  memcpy(words, registers, sizeof registers);
#endif
}
