// The two ways in which a thread moves its chunks of 16 bytes from global to shared memory.
//
// `Own` lists them, one in each of its TURNS: whether it `exists`, its `offset` in shared memory, and its `source`, which is not
// `real` where the chunk is zeros.

#include "gemm/k_tiles.cuh"

template <class Own> DEVICE void copy_chunks(const Arguments& args, const Tile& tile, char* to, Offset k_tile) {
    EACH(Own::TURNS) {
        if (!Own::exists(e)) continue;
        bool real;
        const void* from = Own::source(args, tile, k_tile, e, real);
        copy_async(to + Own::offset(e), from, real);
    }
}

// Through registers, so that the thread can do other work between `fetch` and `store`.
template <class Own> struct HeldChunks {
    Pack<u32, 4> chunks[Own::TURNS];

    DEVICE void fetch(const Arguments& args, const Tile& tile, Offset k_tile) {
        EACH(Own::TURNS) {
            bool real;
            const void* from = Own::source(args, tile, k_tile, e, real);
            load_chunk(chunks[e].words, from, real & Own::exists(e));
        }
    }

    DEVICE void store(const Arguments&, const Tile&, char* to, Offset) const {
        EACH(Own::TURNS) if (Own::exists(e)) chunks[e].template store<4>((u32*)(to + Own::offset(e)));
    }
};
