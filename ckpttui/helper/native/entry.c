/* Starts the helper, whether ckpttui loads it into a running process or libcuda does in cuInit. */
#include "guard/guard.h"
#include "helper.h"
#include "image/image.h"
#include "park/park.h"
#include "room/room.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* pthread_atfork() calls this, and is itself not in the shared library of every glibc. */
int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *dso);

/* A forked child has its parent's variables, but none of its threads or images. */
static void reset_in_child(void)
{
    status_reset_in_child();
    notice_reset_in_child();
    gate_reset_in_child();
    sharer_reset_in_child();
    restart_reset_in_child();
    reserve_reset_in_child();
    park_reset_in_child();
    disk_reset_in_child();
    copy_reset_in_child();
    store_reset_in_child();
    image_reset_in_child();
    hooks_reset_in_child();
}

static call_handler *find_in(const struct named_handler *list, const char *name)
{
    while (list->name && strcmp(name, list->name) != 0)
        list++;
    return list->handler;
}

static call_handler *find_handler(const char *name)
{
    call_handler *for_room = status->room.is_supported ? find_in(room_handlers, name) : NULL;
    return for_room ? for_room : find_in(park_handlers, name);
}

static bool before_checkpoint(void)
{
    give_up_reserves();
    return park_before_checkpoint();
}

static void start(const struct libcuda *libcuda, uint64_t options, uint64_t cpu_limit,
                  bool is_in_cuinit)
{
    static bool has_fork_handler;
    if (is_adopted_process() || !hooks_claim(libcuda) || !status_create(options, cpu_limit))
        return;
    has_fork_handler = has_fork_handler || __register_atfork(NULL, NULL, reset_in_child, NULL) == 0;
    if (is_in_cuinit)
        expect_sharer();
    status->room.is_supported = find_driver_functions(libcuda);
    status->park.is_supported = find_parking_functions(libcuda);
    status->reserve.is_supported = status->room.is_supported && status->park.is_supported;
    status->copy.has_slices = status->save.can_move_data = true;
    const struct step_hooks hooks = {park_before_lock, before_checkpoint};
    bool with_guard =
        hooks_allow_guard() && guard_start(libcuda, is_in_cuinit, find_handler, hooks);
    hooks_install(libcuda, with_guard);
    adopt_process();
    status->abi = STATUS_ABI;
}

/* An attach loads the library on the service thread, and ckpttui then sets the options. */
__attribute__((constructor)) static void on_load(void)
{
    struct libcuda libcuda;
    if (has_service_thread_name() && find_libcuda(NULL, &libcuda))
        start(&libcuda, 0, 0, false);
}

static uint64_t setting(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    return text ? parse_number(&text) : otherwise;
}

/* Starts the library that CUDA_INJECTION64_PATH named before it was set to the helper. */
static int start_chained_library(void)
{
    static bool is_chaining; /* the chain may lead back here */
    const char *path = getenv("CKPTTUI_CHAINED_INJECTION");
    void *library = path && *path && !is_chaining ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialize)(void) = library ? (int (*)(void))dlsym(library, "InitializeInjection") : NULL;
    if (!initialize)
        return 1;
    is_chaining = true;
    int result = initialize();
    is_chaining = false;
    return result;
}

/* libcuda calls this during cuInit, when its service thread is already running. 1 is success. */
EXPORTED int InitializeInjection(void)
{
    /* The other library goes first, so that the gate is in front of any slots that it takes. */
    int result = start_chained_library();
    const uint64_t defaults = OPTION_ALL_SPEEDUPS | OPTION_GUARD | OPTION_WAIT_FOR_ROOM;
    struct libcuda libcuda;
    if (find_libcuda(__builtin_return_address(0), &libcuda) || find_libcuda(NULL, &libcuda))
        start(&libcuda, setting("CKPTTUI_BOOST_OPTIONS", defaults),
              setting("CKPTTUI_BOOST_CPUS", 0), true);
    return result;
}
