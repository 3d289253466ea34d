/* What a request may ask for. Each mode runs in the child, and writes one JSON object. */
#pragma once

#include "gpu.h"

void rlens_probe(FILE *reply);                                     /* probe.c */
void rlens_check(const request *r, kernel k, FILE *reply);         /* check.c */
void rlens_time(const request *r, const kernel k[2], FILE *reply); /* timing.c */
void rlens_run_program(const request *r, FILE *reply);             /* program.c */

/* child.c. It writes a mode's object to the socket, and exits. On a GPU, whose context is slow to
 * make, it writes a zero byte instead, and waits for another request after its size. */
_Noreturn void rlens_answer(request *r, int socket);

/* entry.c forks that child, and is all that the host calls. */
