/* The two kernels, as PTX text that the driver compiles. Each takes a list of `page_move`s.
 *
 * A page has BLOCKS_PER_PAGE blocks of KERNEL_THREADS threads, and a thread takes 16 bytes a round.
 */
#include "park.h"

_Static_assert(PAGE_BYTES / BLOCKS_PER_PAGE == 262144 && KERNEL_THREADS * 16 == 4096 &&
                   sizeof(struct page_move) == 16 && sizeof(struct digest) == 40,
               "the kernels spell these sizes out");

/* Leaves the page's number in %page, its addresses in %to and %from, and the range of offsets that
 * this thread works on in %at and %end. */
#define FIND_OWN_PART                        \
    "  .reg .pred %p;\n"                     \
    "  .reg .u32 %page, %part, %thread;\n"   \
    "  .reg .u64 %to, %from, %at, %end, %a;\n" \
    "  .reg .u32 %m<4>;\n"                   \
    "  mov.u32 %page, %ctaid.x;\n"           \
    "  mov.u32 %part, %ctaid.y;\n"           \
    "  mov.u32 %thread, %tid.x;\n"           \
    "  ld.param.u64 %a, [list];\n"           \
    "  mad.wide.u32 %a, %page, 16, %a;\n"    \
    "  ld.global.v2.u64 {%to, %from}, [%a];\n" \
    "  mul.wide.u32 %at, %part, 262144;\n"   \
    "  add.u64 %end, %at, 262144;\n"         \
    "  mad.wide.u32 %at, %thread, 16, %at;\n"

#define NEXT_ROUND                    \
    "  add.u64 %at, %at, 4096;\n"     \
    "  setp.lt.u64 %p, %at, %end;\n"  \
    "  @%p bra ROUND;\n"

/* NH adds the key to the data word by word, and sums the products of pairs. Each of the four sums
 * uses the key from 16 bytes further on. */
#define HASH(sum, shift)                                             \
    "  ld.global.nc.v4.u32 {%k0, %k1, %k2, %k3}, [%a+" shift "];\n"  \
    "  add.u32 %k0, %k0, %m0;\n"                                     \
    "  add.u32 %k1, %k1, %m1;\n"                                     \
    "  add.u32 %k2, %k2, %m2;\n"                                     \
    "  add.u32 %k3, %k3, %m3;\n"                                     \
    "  mad.wide.u32 " sum ", %k0, %k1, " sum ";\n"                   \
    "  mad.wide.u32 " sum ", %k2, %k3, " sum ";\n"

#define ADD_OTHER_LANE(sum)                               \
    "  mov.b64 {%k0, %k1}, " sum ";\n"                    \
    "  shfl.sync.bfly.b32 %k0, %k0, %lanes, 31, -1;\n"    \
    "  shfl.sync.bfly.b32 %k1, %k1, %lanes, 31, -1;\n"    \
    "  mov.b64 %a, {%k0, %k1};\n"                         \
    "  add.u64 " sum ", " sum ", %a;\n"

#define FOR_EACH_SUM(DO) DO("%s0") DO("%s1") DO("%s2") DO("%s3") DO("%s4")
#define CLEAR(sum) "  mov.u64 " sum ", 0;\n"
#define ADD_TO_DIGEST(sum) "  @%p red.global.add.u64 [%a], " sum ";\n  add.u64 %a, %a, 8;\n"

const char parking_kernels[] =
    ".version 6.0\n"
    ".target sm_50\n"
    ".address_size 64\n"

    /* The digests must start out as zeros. */
    ".visible .entry digest_pages(.param .u64 list, .param .u64 key, .param .u64 digests) {\n"
    FIND_OWN_PART
    "  .reg .u32 %k<4>, %bits, %lanes;\n"
    "  .reg .u64 %s<5>, %key;\n"
    "  ld.param.u64 %key, [key];\n"
    "  mov.u32 %bits, 0;\n"
    FOR_EACH_SUM(CLEAR)
    "ROUND:\n"
    "  add.u64 %a, %to, %at;\n"
    "  ld.global.cg.v4.u32 {%m0, %m1, %m2, %m3}, [%a];\n"
    "  lop3.b32 %bits, %bits, %m0, %m1, 0xFE;\n" /* the OR of all three */
    "  lop3.b32 %bits, %bits, %m2, %m3, 0xFE;\n"
    "  add.u64 %a, %key, %at;\n"
    HASH("%s0", "0") HASH("%s1", "16") HASH("%s2", "32") HASH("%s3", "48")
    NEXT_ROUND
    "  cvt.u64.u32 %s4, %bits;\n"
    "  mov.u32 %lanes, 16;\n"
    "ADD_UP_WARP:\n"
    FOR_EACH_SUM(ADD_OTHER_LANE)
    "  shr.u32 %lanes, %lanes, 1;\n"
    "  setp.ne.u32 %p, %lanes, 0;\n"
    "  @%p bra ADD_UP_WARP;\n"
    "  and.b32 %thread, %thread, 31;\n"
    "  setp.eq.u32 %p, %thread, 0;\n"
    "  ld.param.u64 %a, [digests];\n"
    "  mad.wide.u32 %a, %page, 40, %a;\n"
    FOR_EACH_SUM(ADD_TO_DIGEST)
    "  ret;\n"
    "}\n"

    ".visible .entry move_pages(.param .u64 list) {\n"
    FIND_OWN_PART
    "  .reg .pred %has_source;\n"
    "  setp.ne.u64 %has_source, %from, 0;\n"
    "  mov.u32 %m0, 0; mov.u32 %m1, 0; mov.u32 %m2, 0; mov.u32 %m3, 0;\n"
    "ROUND:\n"
    "  add.u64 %a, %from, %at;\n"
    "  @%has_source ld.global.cg.v4.u32 {%m0, %m1, %m2, %m3}, [%a];\n"
    "  add.u64 %a, %to, %at;\n"
    "  st.global.v4.u32 [%a], {%m0, %m1, %m2, %m3};\n"
    NEXT_ROUND
    "  ret;\n"
    "}\n";
