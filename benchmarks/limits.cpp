// The most that this machine's cores can do, with the kernels' own instructions. Takes a count of threads.
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "../kernels/byte_tile.h"
#include "../kernels/memory.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

constexpr int CHAINS = 12;  // independent sums, enough to fill the pipelines
constexpr Size STEPS = 20'000'000, BYTES = 1 << 30;

// The best of five, in billions a second, when each thread's work(thread) does `amount`.
template <class Work>
double rate(int threads, double amount, Work work) {
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    auto started = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
    for (std::thread& each : running) each.join();
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
    best = std::max(best, threads * amount / seconds.count() / 1e9);
  }
  return best;
}

INLINE void observe(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

double float_rate(int threads) {
  return rate(threads, 2.0 * STEPS * CHAINS * LANES, [](int thread) {
    Floats sums[CHAINS], factor = splat(float(thread));
    UNROLL for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = splat(float(chain));
    for (Size step = 0; step < STEPS; ++step) {
      UNROLL for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = fma(factor, factor, sums[chain]);
    }
    Floats all = {};
    UNROLL for (int chain = 0; chain < CHAINS; ++chain) all += sums[chain];
    observe(&all);
  });
}

// One tile's product, again and again, with all its operands in the first-level cache.
template <bool FINE>
double tile_rate(int threads) {
  constexpr int ROWS = DEEP_TILE.rows, VECTORS = DEEP_TILE.vectors, COLUMNS = DEEP_TILE.columns();
  constexpr Size DEPTH = 256, ROUNDS = 4'000'000'000 / (ROWS * COLUMNS * DEPTH) * LANES / 2;
  return rate(threads, 2.0 * ROUNDS * ROWS * COLUMNS * DEPTH, [](int) {
    alignas(CACHE_LINE) int8_t inputs[ROWS * 2 * DEPTH] = {};
    alignas(CACHE_LINE) uint32_t panel[DEPTH / 4 * COLUMNS] = {};
    const Tiles tiles;
    for (Size round = 0; round < ROUNDS; ++round) {
      Ints sums[ROWS][VECTORS], results[ROWS][VECTORS];
      EACH_IN_TILE(ROWS, VECTORS) sums[r][v] = Ints{};
      observe(inputs), observe(panel);
      FINE ? multiply_fine<COLUMNS>(sums, inputs, DEPTH, panel, DEPTH)
           : add_products<COLUMNS>(sums, inputs, DEPTH, panel, DEPTH);
      EACH_IN_TILE(ROWS, VECTORS) results[r][v] = sums[r][v];
      observe(results);
    }
  });
}

// Each thread reads from several places at once, which is faster than reading from one.
double memory_rate(int threads) {
  constexpr int STREAMS = 4;
  const Size share = BYTES / threads / CACHE_LINE * CACHE_LINE;
  const Size apart = share / STREAMS / CACHE_LINE * CACHE_LINE - 17 * 1024;  // so that they use different cache sets
  const Block memory(BYTES);
#ifdef __linux__
  madvise(reinterpret_cast<void*>(round_up(reinterpret_cast<Size>(memory.start()), 4096)), BYTES - 4096, MADV_HUGEPAGE);
#endif
  std::fill_n(memory.start(), BYTES, 1);
  return rate(threads, STREAMS * apart, [&](int thread) {
    Ints sum = {};
    for (const char *at = memory.start() + thread * share, *end = at + apart; at < end; at += CACHE_LINE) {
      UNROLL for (int stream = 0; stream < STREAMS; ++stream) {
        fetch_ahead(at + stream * apart, AHEAD / STREAMS);
        sum += load<Ints>(at + stream * apart);
      }
    }
    const Ints result = sum;
    observe(&result);
  });
}

extern "C" int has_amx();

int main(int, char** arguments) {
#ifdef USE_AMX
  if (!has_amx()) return 1;  // this also asks the system for the tile registers
#endif
  const int threads = std::atoi(arguments[1]);
  std::printf("{\"f32\": %f, \"int16\": %f, \"int8\": %f, \"bytes\": %f}\n", float_rate(threads),
              tile_rate<true>(threads), tile_rate<false>(threads), memory_rate(threads));
}
