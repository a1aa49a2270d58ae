/* Says which function handles which CUDA call. The names are exact, since versions differ. */
#include "room.h"

const struct named_handler room_handlers[] = {
    {"cuMemAlloc_v2", on_allocate},
    {"cuMemAllocPitch_v2", on_allocate_rows},
    {"cuMemCreate", on_create_memory},
    {"cuMemAllocAsync", on_allocate_from_pool},
    {"cuMemAllocAsync_ptsz", on_allocate_from_pool},
    {"cuMemAllocFromPoolAsync", on_allocate_from_pool},
    {"cuMemAllocFromPoolAsync_ptsz", on_allocate_from_pool},
    {"cuArrayCreate_v2", on_create_array},
    {"cuArray3DCreate_v2", on_create_3d_array},
    {"cuMipmappedArrayCreate", on_create_mipmapped_array},

    {"cuDevicePrimaryCtxRetain", on_retain_context},
    {"cuCtxCreate_v2", on_create_context},
    {"cuCtxCreate_v3", on_create_context},
    {"cuCtxCreate_v4", on_create_context},

    {"cuMemGetInfo_v2", on_get_memory_figures},
    {"cuDeviceGet", on_get_device},
    {"cuDeviceGetAttribute", on_get_attribute},
    {"cuDeviceGetDefaultMemPool", on_get_default_pool},
    {"cuDeviceGetName", on_get_name},
    {"cuDeviceGetPCIBusId", on_get_bus_id},
    {"cuDeviceGetUuid", on_get_uuid},
    {"cuDeviceGetUuid_v2", on_get_uuid},
    {"cuDeviceTotalMem_v2", on_get_total_memory},
    {"cuMemPoolGetAttribute", on_get_pool_attribute},
    {NULL, NULL},
};
