// Defines, for COLUMNS that are a multiple of 32 up to 256, the two forms of
//
//     wgmma<COLUMNS, TRANSPOSED_B = false>(A{}, B{}, d, a, b)
//
// which adds the product of 64 rows and COLUMNS columns, with 32 bytes of K, to the blocks from `d` on. Each warp has 16 of
// the rows, laid out as `mma`'s are. `b` is a matrix descriptor, and `a` is another or the warp's FragmentA. K is contiguous
// in both, or with TRANSPOSED_B the 16-bit columns are. The types are those of `multiply_fragments`. With e4m3, the sums keep
// only 13 fractional bits.

// The instruction names every register, so each width has its own spelling: 32 columns take 16 registers.
#define KETCH_NAMES_32 "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17"
#define KETCH_NAMES_64 KETCH_NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define KETCH_NAMES_96 KETCH_NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"
#define KETCH_NAMES_128 KETCH_NAMES_96 ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define KETCH_NAMES_160 KETCH_NAMES_128 ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"
#define KETCH_NAMES_192 KETCH_NAMES_160 ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"
#define KETCH_NAMES_224 KETCH_NAMES_192 ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113"
#define KETCH_NAMES_256 KETCH_NAMES_224 ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"
#define KETCH_BLOCK(kind, j) kind(d[j][0]), kind(d[j][1]), kind(d[j][2]), kind(d[j][3])
#define KETCH_BAND(kind, j) KETCH_BLOCK(kind, j), KETCH_BLOCK(kind, j + 1), KETCH_BLOCK(kind, j + 2), KETCH_BLOCK(kind, j + 3)
#define KETCH_SUMS_32(kind) KETCH_BAND(kind, 0)
#define KETCH_SUMS_64(kind) KETCH_SUMS_32(kind), KETCH_BAND(kind, 4)
#define KETCH_SUMS_96(kind) KETCH_SUMS_64(kind), KETCH_BAND(kind, 8)
#define KETCH_SUMS_128(kind) KETCH_SUMS_96(kind), KETCH_BAND(kind, 12)
#define KETCH_SUMS_160(kind) KETCH_SUMS_128(kind), KETCH_BAND(kind, 16)
#define KETCH_SUMS_192(kind) KETCH_SUMS_160(kind), KETCH_BAND(kind, 20)
#define KETCH_SUMS_224(kind) KETCH_SUMS_192(kind), KETCH_BAND(kind, 24)
#define KETCH_SUMS_256(kind) KETCH_SUMS_224(kind), KETCH_BAND(kind, 28)

template <bool> struct KetchIf {};
template <> struct KetchIf<true> { typedef int Type; };

// `unused` gives the sums the same numbers in both forms.
#define KETCH_WGMMA(N, A, B, Sum, kind, types, from_shared, from_registers)                                          \
    template <u32 COLUMNS, bool TRANSPOSED_B = false, typename KetchIf<COLUMNS == N>::Type = 0>                      \
    DEVICE void wgmma(A, B, LaneAccumulators<Sum>* d, u64 a, u64 b) {                                                \
        static_assert(sizeof(B) == 2 || !TRANSPOSED_B, "only 16-bit operands can be transposed");                    \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N types " {" KETCH_NAMES_##N "}, %0, %1, " from_shared ";" \
                     : "+l"(a), "+l"(b), KETCH_SUMS_##N(kind) : "n"((int)TRANSPOSED_B));                             \
    }                                                                                                                \
    template <u32 COLUMNS, bool TRANSPOSED_B = false, typename KetchIf<COLUMNS == N>::Type = 0>                      \
    DEVICE void wgmma(A, B, LaneAccumulators<Sum>* d, const FragmentA& a, u64 b) {                                   \
        static_assert(sizeof(B) == 2 || !TRANSPOSED_B, "only 16-bit operands can be transposed");                    \
        u32 unused;                                                                                                  \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N types " {" KETCH_NAMES_##N "}, " from_registers ";"      \
                     : "=r"(unused), "+l"(b), KETCH_SUMS_##N(kind)                                                   \
                     : "n"((int)TRANSPOSED_B), "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]));  \
    }
// `flag` and `words` name the operands that follow the sums: TRANSPOSED_B, and the fragment.
#define KETCH_WGMMA_HALVES(N, Half, flag, words) \
    KETCH_WGMMA(N, Half, Half, float, "+f", "k16.f32." #Half "." #Half, "1, 1, 1, 0, " flag, words ", %1, 1, 1, 1, " flag)
#define KETCH_WGMMA_BYTES(N, A, B, types, words) KETCH_WGMMA(N, A, B, i32, "+r", "k32.s32." types, "1", words ", %1, 1")
#define KETCH_WGMMA_WIDTH(N, flag, words)                                                     \
    KETCH_WGMMA(N, e4m3, e4m3, float, "+f", "k32.f32.e4m3.e4m3", "1, 1, 1", words ", %1, 1, 1, 1") \
    KETCH_WGMMA_HALVES(N, f16, flag, words) KETCH_WGMMA_HALVES(N, bf16, flag, words)          \
    KETCH_WGMMA_BYTES(N, i8, i8, "s8.s8", words) KETCH_WGMMA_BYTES(N, i8, u8, "s8.u8", words) \
    KETCH_WGMMA_BYTES(N, u8, i8, "u8.s8", words) KETCH_WGMMA_BYTES(N, u8, u8, "u8.u8", words)

KETCH_WGMMA_WIDTH(32, "%18", "{%19,%20,%21,%22}")
KETCH_WGMMA_WIDTH(64, "%34", "{%35,%36,%37,%38}")
KETCH_WGMMA_WIDTH(96, "%50", "{%51,%52,%53,%54}")
KETCH_WGMMA_WIDTH(128, "%66", "{%67,%68,%69,%70}")
KETCH_WGMMA_WIDTH(160, "%82", "{%83,%84,%85,%86}")
KETCH_WGMMA_WIDTH(192, "%98", "{%99,%100,%101,%102}")
KETCH_WGMMA_WIDTH(224, "%114", "{%115,%116,%117,%118}")
KETCH_WGMMA_WIDTH(256, "%130", "{%131,%132,%133,%134}")
