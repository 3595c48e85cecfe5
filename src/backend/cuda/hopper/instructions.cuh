#pragma once

#include <cuda.h>

#include "backend/cuda/tiles.cuh"

// The instructions that only sm_90a has: barriers that count bytes, the copy engine, and products by a group of
// four warps. Addresses are in shared memory's own space.
namespace ferrule::cuda {

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

__device__ inline Floats<4> read_from_block(uint32_t address, int block_of_cluster) {
  Floats<4> floats;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
      "  ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(floats[0]), "=f"(floats[1]), "=f"(floats[2]), "=f"(floats[3])
      : "r"(address), "r"(block_of_cluster)
      : "memory");
  return floats;
}

// True in one lane. Unlike after a test of the lane's index, the compiler knows that it is only one.
__device__ inline bool is_elected() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

// A phase ends once `arrivals` threads have arrived and the bytes that they announced have landed.
struct Barrier {
  uint32_t address;

  __device__ void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Arrives once this thread's fetch_pack() calls have landed.
  __device__ void arrive_after_fetches() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  // The same for a thread that has also stored to shared memory.
  __device__ void arrive_after_all_writes() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    arrive();
  }
  __device__ void arrive_in_block(int block_of_cluster) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(block_of_cluster)
        : "memory");
  }
  // For the end of the phase with this parity. A new barrier counts as having ended an odd one.
  __device__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra AGAIN; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// A place in a ring of stages, with the parity of the laps so far.
template <int Stages>
struct RingPlace {
  int stage = 0;
  uint32_t lap = 0;

  __device__ void advance() {
    if (++stage < Stages) return;
    stage = 0;
    lap ^= 1;
  }
};

// One of the block's numbered barriers opens once so many threads have arrived or are waiting. Number 0 is taken.
__device__ inline void sync_threads_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// These leave each thread of a group of four warps with so many.
template <int Registers>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Until this thread's fetch_pack() calls have landed.
__device__ inline void finish_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline uint4& pack_at(uint32_t address) { return *static_cast<uint4*>(__cvta_shared_to_generic(address)); }

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Calls a range of memory into the L2 cache, but for a few bytes at its end.
__device__ inline void prefetch_range(const std::byte* start, int bytes) {
  const int before = reinterpret_cast<uintptr_t>(start) % 16;
  if (before + bytes < 16) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start - before), "r"((before + bytes) / 16 * 16));
}

// With `to_both`, the data lands in both blocks of the cluster, and counts on both their barriers.
#define FERRULE_COPY(rank, option, coordinates, ...)                                                      \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" option \
               " [%0], [%1, " coordinates "], [%2]" __VA_ARGS__ ";" ::"r"(target),                        \
               "l"(&map), "r"(barrier.address), "r"(row), "r"(col), "h"(uint16_t{3}), "r"(0)              \
               : "memory")

__device__ inline void fetch_box(uint32_t target, const CUtensorMap& map, int row, int col, Barrier barrier,
                                 bool to_both) {
  if (to_both) {
    FERRULE_COPY("2d", ".multicast::cluster", "{%4, %3}", ", %5");
  } else {
    FERRULE_COPY("2d", "", "{%4, %3}", "");
  }
}

// `col` counts boxes.
__device__ inline void fetch_strip(uint32_t target, const CUtensorMap& map, int row, int col, Barrier barrier,
                                   bool to_both) {
  if (to_both) {
    FERRULE_COPY("3d", ".multicast::cluster", "{%6, %3, %4}", ", %5");
  } else {
    FERRULE_COPY("3d", "", "{%6, %3, %4}", "");
  }
}
#undef FERRULE_COPY

// Lets the copy engine and the products see what this thread wrote to shared memory.
__device__ inline void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void store_box(const CUtensorMap& map, int row, int col, uint32_t source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(col),
               "r"(row), "r"(source)
               : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's stores have read their sources.
__device__ inline void await_store_sources() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Lane i names row i % 16 of the fragment's left half, or from 16 on of its right half.
__device__ inline void put_fragment(uint32_t address, const Left& fragment) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(fragment.pairs[0]), "r"(fragment.pairs[1]), "r"(fragment.pairs[2]), "r"(fragment.pairs[3])
               : "memory");
}

// The same for the fragment's transpose, of which lane i names row i % 8 + i / 16 * 8, and half i / 8 % 2.
__device__ inline void put_transposed(uint32_t address, const Left& fragment) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(fragment.pairs[0]), "r"(fragment.pairs[1]), "r"(fragment.pairs[2]), "r"(fragment.pairs[3])
               : "memory");
}

// Four transposed 8 x 8 quarters, of which lane i names row i % 8 of quarter i / 8.
__device__ inline Left read_transposed(uint32_t address) {
  Left quarters;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(quarters.pairs[0]), "=r"(quarters.pairs[1]), "=r"(quarters.pairs[2]), "=r"(quarters.pairs[3])
               : "r"(address)
               : "memory");
  return quarters;
}

// Where a box with rows of 32, 64 or 128 bytes keeps one of its packs.
template <int RowBytes>
__device__ uint32_t swizzled(int row, int pack) {
  return row * RowBytes + (pack ^ (row / (128 / RowBytes) % (RowBytes / 16))) * 16;
}

// Describes such boxes as a factor of multiply_add().
__device__ inline uint64_t describe(uint32_t address, uint64_t row_bytes, uint64_t bytes_to_next_box) {
  const uint64_t swizzle = row_bytes == 128 ? 1 : 2;
  return (address & 0x3FFFF) >> 4 | (bytes_to_next_box >> 4) << 16 | (8 * row_bytes >> 4) << 32 | swizzle << 62;
}

__device__ inline uint64_t moved(uint64_t description, int bytes) { return description + (bytes >> 4); }

// Products run in the background, between begin_products() and await_products(), and own their registers
// meanwhile. pin() keeps the compiler from moving work on those past such a border.
template <int Parts>
__device__ void pin(Sums (&sums)[Parts]) {
#pragma unroll
  for (int i = 0; i < Parts * Sums::kCount; ++i) {
    asm volatile("" : "+f"(sums[i / Sums::kCount][i % Sums::kCount])::"memory");
  }
}

template <int Parts>
__device__ void pin(Left (&factors)[Parts]) {
#pragma unroll
  for (int i = 0; i < Parts * 4; ++i) asm volatile("" : "+r"(factors[i / 4].pairs[i % 4])::"memory");
}

template <int Parts>
__device__ void begin_products(Sums (&sums)[Parts]) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Makes a group of the products since the last call.
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest `Pending` groups.
template <int Pending, int Parts>
__device__ void await_products(Sums (&sums)[Parts]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  pin(sums);
}

// The instruction lists every sum. The factors come first, as outputs, so that the sums' numbers are the same for
// every width.
#define FERRULE_NAMES_1 "%6, %7, %8, %9, %10, %11, %12, %13"
#define FERRULE_NAMES_2 FERRULE_NAMES_1 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define FERRULE_NAMES_3 FERRULE_NAMES_2 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define FERRULE_NAMES_4 FERRULE_NAMES_3 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define FERRULE_NAMES_5 FERRULE_NAMES_4 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define FERRULE_NAMES_6 FERRULE_NAMES_5 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define FERRULE_NAMES_7 FERRULE_NAMES_6 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define FERRULE_NAMES_8 FERRULE_NAMES_7 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define FERRULE_NAMES_9 FERRULE_NAMES_8 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define FERRULE_NAMES_10 FERRULE_NAMES_9 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define FERRULE_NAMES_11 FERRULE_NAMES_10 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define FERRULE_NAMES_12 FERRULE_NAMES_11 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define FERRULE_NAMES_13 FERRULE_NAMES_12 ", %102, %103, %104, %105, %106, %107, %108, %109"
#define FERRULE_NAMES_14 FERRULE_NAMES_13 ", %110, %111, %112, %113, %114, %115, %116, %117"
#define FERRULE_NAMES_15 FERRULE_NAMES_14 ", %118, %119, %120, %121, %122, %123, %124, %125"
#define FERRULE_NAMES_16 FERRULE_NAMES_15 ", %126, %127, %128, %129, %130, %131, %132, %133"
#define FERRULE_PART(n)                                                                                       \
  "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3]), "+f"(sums[n][4]), "+f"(sums[n][5]), \
      "+f"(sums[n][6]), "+f"(sums[n][7])
#define FERRULE_SUMS_1 FERRULE_PART(0)
#define FERRULE_SUMS_2 FERRULE_SUMS_1, FERRULE_PART(1)
#define FERRULE_SUMS_3 FERRULE_SUMS_2, FERRULE_PART(2)
#define FERRULE_SUMS_4 FERRULE_SUMS_3, FERRULE_PART(3)
#define FERRULE_SUMS_5 FERRULE_SUMS_4, FERRULE_PART(4)
#define FERRULE_SUMS_6 FERRULE_SUMS_5, FERRULE_PART(5)
#define FERRULE_SUMS_7 FERRULE_SUMS_6, FERRULE_PART(6)
#define FERRULE_SUMS_8 FERRULE_SUMS_7, FERRULE_PART(7)
#define FERRULE_SUMS_9 FERRULE_SUMS_8, FERRULE_PART(8)
#define FERRULE_SUMS_10 FERRULE_SUMS_9, FERRULE_PART(9)
#define FERRULE_SUMS_11 FERRULE_SUMS_10, FERRULE_PART(10)
#define FERRULE_SUMS_12 FERRULE_SUMS_11, FERRULE_PART(11)
#define FERRULE_SUMS_13 FERRULE_SUMS_12, FERRULE_PART(12)
#define FERRULE_SUMS_14 FERRULE_SUMS_13, FERRULE_PART(13)
#define FERRULE_SUMS_15 FERRULE_SUMS_14, FERRULE_PART(14)
#define FERRULE_SUMS_16 FERRULE_SUMS_15, FERRULE_PART(15)

#define FERRULE_WGMMA(parts, cols, type, factors)                                                           \
  if constexpr (Parts == parts)                                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" cols "k16.f32." type "." type " {" FERRULE_NAMES_##parts \
               "}, " factors ";"                                                                            \
               : "+l"(left), "+l"(right), "+r"(own.pairs[0]), "+r"(own.pairs[1]), "+r"(own.pairs[2]),       \
                 "+r"(own.pairs[3]), FERRULE_SUMS_##parts)
#define FERRULE_ANY_WIDTH(type, factors)   \
  FERRULE_WGMMA(1, "16", type, factors);   \
  FERRULE_WGMMA(2, "32", type, factors);   \
  FERRULE_WGMMA(3, "48", type, factors);   \
  FERRULE_WGMMA(4, "64", type, factors);   \
  FERRULE_WGMMA(5, "80", type, factors);   \
  FERRULE_WGMMA(6, "96", type, factors);   \
  FERRULE_WGMMA(7, "112", type, factors);  \
  FERRULE_WGMMA(8, "128", type, factors);  \
  FERRULE_WGMMA(9, "144", type, factors);  \
  FERRULE_WGMMA(10, "160", type, factors); \
  FERRULE_WGMMA(11, "176", type, factors); \
  FERRULE_WGMMA(12, "192", type, factors); \
  FERRULE_WGMMA(13, "208", type, factors); \
  FERRULE_WGMMA(16, "256", type, factors)
#define FERRULE_ANY_TYPE(factors)            \
  static_assert(Parts <= 13 || Parts == 16); \
  if constexpr (std::is_same_v<T, Bf16>) {   \
    FERRULE_ANY_WIDTH("bf16", factors);      \
  } else {                                   \
    FERRULE_ANY_WIDTH("f16", factors);       \
  }

// sums += left * right', over 16 terms, where each warp of the group holds 16 of the 64 rows. `right` lies in
// shared memory as it is, or transposed. `left` is there too, or in the warps' own registers.
template <class T, bool Transposed, int Parts>
__device__ void multiply_add(Sums (&sums)[Parts], uint64_t left, uint64_t right) {
  Left own{};
  if constexpr (Transposed) {
    FERRULE_ANY_TYPE("%0, %1, 1, 1, 1, 0, 1")
  } else {
    FERRULE_ANY_TYPE("%0, %1, 1, 1, 1, 0, 0")
  }
}

template <class T, bool Transposed, int Parts>
__device__ void multiply_add(Sums (&sums)[Parts], Left own, uint64_t right) {
  uint64_t left = 0;
  if constexpr (Transposed) {
    FERRULE_ANY_TYPE("{%2, %3, %4, %5}, %1, 1, 1, 1, 1")
  } else {
    FERRULE_ANY_TYPE("{%2, %3, %4, %5}, %1, 1, 1, 1, 0")
  }
}

// The same in bfloat16 for 128 columns or more, where it is `left` that may be transposed.
template <bool Transposed, int Parts>
__device__ void multiply_add_wide(Sums (&sums)[Parts], uint64_t left, uint64_t right) {
  static_assert(Parts >= 8 && Parts <= 16);
  Left own{};
#define FERRULE_WIDE(factors)                \
  FERRULE_WGMMA(8, "128", "bf16", factors);  \
  FERRULE_WGMMA(9, "144", "bf16", factors);  \
  FERRULE_WGMMA(10, "160", "bf16", factors); \
  FERRULE_WGMMA(11, "176", "bf16", factors); \
  FERRULE_WGMMA(12, "192", "bf16", factors); \
  FERRULE_WGMMA(13, "208", "bf16", factors); \
  FERRULE_WGMMA(14, "224", "bf16", factors); \
  FERRULE_WGMMA(15, "240", "bf16", factors); \
  FERRULE_WGMMA(16, "256", "bf16", factors);
  if constexpr (Transposed) {
    FERRULE_WIDE("%0, %1, 1, 1, 1, 1, 0")
  } else {
    FERRULE_WIDE("%0, %1, 1, 1, 1, 0, 0")
  }
#undef FERRULE_WIDE
}

// sums = left * right'.
template <class T, int Parts>
__device__ void multiply(Sums (&sums)[Parts], uint64_t left, uint64_t right) {
  Left own{};
  FERRULE_ANY_TYPE("%0, %1, 0, 1, 1, 0, 0")
}

}  // namespace ferrule::cuda
