/* The helper is ckpttui's library inside a CUDA process. docs/helper.md has the whole picture.
 *
 * core/ is the lowest layer. guard/ and image/ build on it and do not know of each other. room/ and
 * park/ build on guard/. The files in this folder connect them to libcuda.
 */
#ifndef CKPTTUI_HELPER_H
#define CKPTTUI_HELPER_H

#include "core/core.h"
#include "core/nvidia.h"

#define EXPORTED __attribute__((visibility("default")))

/* ioctls.c */

int allocate_when_there_is_room(ioctl_function *send, int fd, unsigned long request,
                                void *argument);
void trace_ioctl(unsigned long request, const void *argument, uint64_t time);

/* hooks.c */

/* Finds the hooks' slots. False if one is missing, or if another copy of the helper has them. */
bool hooks_claim(const struct libcuda *libcuda);
bool hooks_allow_guard(void);
void hooks_install(const struct libcuda *libcuda, bool with_guard);
void hooks_reset_in_child(void);

#endif
