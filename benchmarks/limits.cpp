// The most that this machine's cores can do, with the kernels' own instructions. Takes a count of threads.
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "../kernels/memory.h"

constexpr int CHAINS = 12;  // independent sums, enough to fill the pipelines
constexpr Size STEPS = 20'000'000, WORDS = 128 << 20;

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

template <class Vector, class Add>
double products(int threads, int in_a_lane, Add add) {
  return rate(threads, 2.0 * STEPS * CHAINS * LANES * in_a_lane, [&](int) {
    Vector sums[CHAINS] = {}, factor = {};
    for (Size step = 0; step < STEPS; ++step) {
      UNROLL for (int chain = 0; chain < CHAINS; ++chain) {
        asm volatile("" : "+v"(factor));
        sums[chain] = add(sums[chain], factor, factor);
      }
    }
    UNROLL for (int chain = 0; chain < CHAINS; ++chain) asm volatile("" ::"v"(sums[chain]));
  });
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const Size share = WORDS * 2 / threads / LANES * LANES;
  std::shared_ptr<uint32_t> memory = weight_memory(share * threads);
  std::fill_n(memory.get(), share * threads, 1);
  double bytes = rate(threads, 4.0 * share, [&](int thread) {
    Ints sum = {};
    for (const uint32_t *at = memory.get() + thread * share, *end = at + share; at < end; at += LANES) {
      fetch_ahead(at);
      sum += load<Ints>(at);
    }
    asm volatile("" ::"v"(sum));
  });
  std::printf("{\"f32\": %f, \"int16\": %f, \"int8\": %f, \"bytes\": %f}\n",
              products<Floats>(threads, 1, [](Floats sum, Floats a, Floats b) { return fma(a, b, sum); }),
              products<Ints>(threads, 2, [](Ints sum, Ints a, Ints b) { return dot_shorts(sum, a, b); }),
              products<Ints>(threads, 4, [](Ints sum, Ints a, Ints b) { return dot_bytes(sum, a, b); }), bytes);
}
