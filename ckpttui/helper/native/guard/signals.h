/* Lets a process be ended or interrupted while its calls are held. Any thread may call these. */
#ifndef CKPTTUI_SIGNALS_H
#define CKPTTUI_SIGNALS_H

#include "../core/core.h"

/* Call it again from time to time, since the application may set other handlers. */
void watch_signals(bool on);
/* Whether SIGTERM has come lately, while signals were watched. */
bool is_ending(void);
/* Whether a call that has been held since then is to fail, since the sharer can make no room. */
bool is_given_up(uint64_t held_since);
/* Whether the entry point does nothing but give something back. */
bool only_releases(const char *name);

#endif
