// The operators of a decoding step, for x86 processors with AVX2. cpu_kernels.py compiles and calls them.
//
// Sums are taken in float32. A sum's order depends only on its length, and never on the other rows or on the
// number of threads, so a row gets the same bits in every batch.
#include <float.h>
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#define PANEL 16        // columns of a product that are computed together, in two vectors
#define TILE_ROWS 6     // and rows, whose sums then fill the registers
#define CHUNK 64        // keys whose scores are held at once
#define BLOCK_HEADS 48  // and query heads, unless one token has more

typedef union { float value; uint32_t bits; } Word;

#ifdef BFLOAT16
typedef uint16_t element;
INLINE float widen(element x) { return (Word){.bits = (uint32_t)x << 16}.value; }
INLINE element narrow(float x) {  // to the nearest, and a tie to the even one
  const uint32_t bits = (Word){.value = x}.bits;
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float element;
INLINE float widen(element x) { return x; }
INLINE element narrow(float x) { return x; }
#endif

// e^x to within rounding, for |x| < 80, beyond which its products could be denormal and so slow.
// Unlike expf, it is vectorised without a further library.
INLINE float exponential(float x) {
  x = x < -80.0f ? -80.0f : x > 80.0f ? 80.0f : x;  // a NaN passes
  Word power = {x * 1.44269504f + 0x1.8p23f};       // the sum rounds to an integer n, and x = n ln 2 + r
  const float n = power.value - 0x1.8p23f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const float series = (((1.0f / 5040 * r + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
  power.bits = (power.bits + 127) << 23;
  return (((series * r + 0.5f) * r + 1.0f) * r + 1.0f) * power.value;
}

// Products

// What is read next. Every loop fetches a little of it, so that the memory is never idle.
typedef struct { const char *next; int64_t step; } Prefetch;

INLINE void prefetch(Prefetch *ahead) {
  __builtin_prefetch(ahead->next, 0, 2);
  ahead->next += ahead->step;
}

// Turn rows [count, width] into the columns of a panel [width, PANEL]. Spare columns repeat the last.
INLINE void transpose(const float *rows, int64_t count, int64_t width, float *panel, Prefetch *ahead) {
  for (int64_t first = 0; first < PANEL; first += 8) {
    const float *row[8];
    UNROLLED for (int r = 0; r < 8; r++) row[r] = rows + MIN(first + r, count - 1) * width;
    int64_t k = 0;
    for (; k + 4 <= width; k += 4) {
      __m256 in[4];
      UNROLLED for (int r = 0; r < 4; r++) in[r] = _mm256_loadu2_m128(row[r + 4] + k, row[r] + k);
      const __m256 low[2] = {_mm256_unpacklo_ps(in[0], in[1]), _mm256_unpacklo_ps(in[2], in[3])};
      const __m256 high[2] = {_mm256_unpackhi_ps(in[0], in[1]), _mm256_unpackhi_ps(in[2], in[3])};
      float *out = panel + k * PANEL + first;
      _mm256_storeu_ps(out, _mm256_shuffle_ps(low[0], low[1], 0x44));
      _mm256_storeu_ps(out + PANEL, _mm256_shuffle_ps(low[0], low[1], 0xee));
      _mm256_storeu_ps(out + 2 * PANEL, _mm256_shuffle_ps(high[0], high[1], 0x44));
      _mm256_storeu_ps(out + 3 * PANEL, _mm256_shuffle_ps(high[0], high[1], 0xee));
      prefetch(ahead);
      prefetch(ahead);
    }
    for (; k < width; k++)
      for (int r = 0; r < 8; r++) panel[k * PANEL + first + r] = row[r][k];
  }
}

// outputs [rows, count] = inputs [rows, depth] x panel [depth, PANEL], for the panel's first `count` columns.
typedef struct {
  const float *inputs;
  const void *panel;
  float *outputs;
  int64_t input_stride, panel_stride, output_stride;
  int64_t depth, count;
  int64_t add;          // whether to add to the outputs
  const float *scales;  // [PANEL], for a panel in 8 bits
} Product;

INLINE __m256 load_weights(const void *panel, int64_t index, int in_8_bits) {
  if (!in_8_bits) return _mm256_loadu_ps((const float *)panel + index);
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)((const int8_t *)panel + index))));
}

// With 4 `vectors`, it takes two whole panels that follow one another.
INLINE void tile(int rows, int vectors, int in_8_bits, Product p, int64_t first, Prefetch *ahead) {
  const float *inputs = p.inputs + first * p.input_stride;
  __m256 sums[TILE_ROWS][4] = {0};
  for (int64_t k = 0; k < p.depth; k++) {
    prefetch(ahead);
    __m256 weights[4];
    UNROLLED for (int v = 0; v < vectors; v++)
      weights[v] = load_weights(p.panel, (v / 2 * p.depth + k) * p.panel_stride + v % 2 * 8, in_8_bits);
    UNROLLED for (int r = 0; r < rows; r++) {
      const __m256 input = _mm256_set1_ps(inputs[r * p.input_stride + k]);
      UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = _mm256_fmadd_ps(input, weights[v], sums[r][v]);
    }
  }
  UNROLLED for (int v = 0; v < vectors; v++) {
    const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    const __m256i real = _mm256_cmpgt_epi32(_mm256_set1_epi32(p.count - 8 * v), lanes);
    const __m256 scale = in_8_bits ? _mm256_loadu_ps(p.scales + 8 * v) : _mm256_set1_ps(1);
    UNROLLED for (int r = 0; r < rows; r++) {
      float *place = p.outputs + (first + r) * p.output_stride + 8 * v;
      const __m256 before = p.add ? _mm256_maskload_ps(place, real) : _mm256_setzero_ps();
      const __m256 result = _mm256_fmadd_ps(sums[r][v], scale, before);
      if (p.count == 8 * vectors) _mm256_storeu_ps(place, result);
      else _mm256_maskstore_ps(place, real, result);
    }
  }
}

// The tiles are equally high, since one of few rows has to wait for its own sums.
INLINE void multiply(int64_t rows, int in_8_bits, Product p, Prefetch *ahead) {
  const int64_t tiles = CEIL_DIV(rows, TILE_ROWS);
  for (int64_t number = 0, first = 0, height; number < tiles; number++, first += height) {
    height = rows / tiles + (number < rows % tiles);
    UNROLLED for (int fixed = 1; fixed <= TILE_ROWS; fixed++)  // each height is compiled apart
      if (fixed == height) tile(fixed, 2, in_8_bits, p, first, ahead);
  }
}

// weights [features, width] -> panels [features / PANEL rounded up, width, PANEL].
void pack(int64_t threads, const float *weights, float *panels, int64_t features, int64_t width) {
#pragma omp parallel for num_threads(threads)
  for (int64_t f = 0; f < features; f += PANEL) {
    Prefetch ahead = {(const char *)(weights + (f + PANEL) * width), PANEL * sizeof(float)};
    transpose(weights + f * width, features - f, width, panels + f * width, &ahead);
  }
}

// The same in 8 bits, with `scales` [panels, PANEL] that put each feature's largest weight at 127.
// `scratch` is [threads, width, PANEL].
void pack_rounded(int64_t threads, const float *weights, int8_t *panels, float *scales, float *scratch,
                  int64_t features, int64_t width) {
#pragma omp parallel for num_threads(threads)
  for (int64_t f = 0; f < features; f += PANEL) {
    float *panel = scratch + omp_get_thread_num() * width * PANEL;
    Prefetch ahead = {(const char *)(weights + (f + PANEL) * width), PANEL * sizeof(float)};
    transpose(weights + f * width, features - f, width, panel, &ahead);
    __m256 steps[2] = {0};
    for (int64_t k = 0; k < width; k++)
      UNROLLED for (int v = 0; v < 2; v++) {
        const __m256 size = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), load_weights(panel, k * PANEL + 8 * v, 0));
        steps[v] = _mm256_or_ps(_mm256_max_ps(size, steps[v]), _mm256_cmp_ps(size, size, _CMP_UNORD_Q));  // NaN stays
      }
    UNROLLED for (int v = 0; v < 2; v++) {
      steps[v] = _mm256_max_ps(_mm256_set1_ps(FLT_MIN), _mm256_div_ps(steps[v], _mm256_set1_ps(127)));
      _mm256_storeu_ps(scales + f + 8 * v, steps[v]);
    }
    for (int64_t k = 0; k < width; k++) {
      __m128i halves[2];
      UNROLLED for (int v = 0; v < 2; v++) {
        const __m256i whole = _mm256_cvtps_epi32(_mm256_div_ps(load_weights(panel, k * PANEL + 8 * v, 0), steps[v]));
        halves[v] = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
      }
      _mm_storeu_si128((void *)(panels + f * width + k * PANEL), _mm_packs_epi16(halves[0], halves[1]));
    }
  }
}

// outputs [rows, features] = inputs [rows, width] x weights^T. The outputs' rows are `stride` apart.
// The weights are panels, in 8 bits if there are `scales`. Or, with `scratch` [threads, width, PANEL], they are
// [features, width], and are packed as they are needed.
void linear(int64_t threads, const float *inputs, const void *weights, const float *scales, float *scratch,
            float *outputs, int64_t rows, int64_t width, int64_t features, int64_t stride, int64_t add) {
  if (!rows || !width) return;
  const int64_t bytes = PANEL * width * (scales ? 1 : sizeof(float));
  if (scales && rows <= 2 && features % (2 * PANEL) == 0) {  // one panel's few sums would wait for each other
#pragma omp parallel for num_threads(threads)
    for (int64_t f = 0; f < features; f += 2 * PANEL) {
      const char *panels = (const char *)weights + f * width;
      const Product p = {inputs, panels, outputs + f, width, PANEL, stride, width, 2 * PANEL, add, scales + f};
      Prefetch ahead = {panels + 2 * bytes, 2 * PANEL};
      if (rows == 1) tile(1, 4, 1, p, 0, &ahead);
      else tile(2, 4, 1, p, 0, &ahead);
    }
    return;
  }
  const int64_t step = CEIL_DIV(bytes, width * (CEIL_DIV(rows, TILE_ROWS) + (scratch != NULL)));
#pragma omp parallel for num_threads(threads)
  for (int64_t f = 0; f < features; f += PANEL) {
    const void *panel = (const char *)weights + f / PANEL * bytes;
    Prefetch ahead = {(const char *)panel + bytes, step};
    if (scratch) {
      float *own = scratch + omp_get_thread_num() * width * PANEL;
      transpose(panel, features - f, width, own, &ahead);
      panel = own;
    }
    const Product p = {inputs, panel, outputs + f, width, PANEL, stride, width, MIN(PANEL, features - f), add,
                       scales ? scales + f : NULL};
    if (scales) multiply(rows, 1, p, &ahead);
    else multiply(rows, 0, p, &ahead);
  }
}

// Operators on single rows

void rms_norm(const element *inputs, const element *weight, element *outputs, int64_t rows, int64_t width,
              float epsilon) {
  for (; rows--; inputs += width, outputs += width) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t k = 0; k < width; k++) squares += widen(inputs[k]) * widen(inputs[k]);
    const float scale = 1.0f / sqrtf(squares / width + epsilon);
#pragma omp simd
    for (int64_t k = 0; k < width; k++) outputs[k] = narrow(widen(inputs[k]) * scale * widen(weight[k]));
  }
}

// inputs [rows, 2 x width], the gate first.
void swiglu(int64_t threads, const element *inputs, element *outputs, int64_t rows, int64_t width) {
#pragma omp parallel for num_threads(threads)
  for (int64_t r = 0; r < rows; r++) {
    const element *gate = inputs + 2 * r * width, *up = gate + width;
#pragma omp simd
    for (int64_t k = 0; k < width; k++)
      outputs[r * width + k] = narrow(widen(gate[k]) / (1.0f + exponential(-widen(gate[k]))) * widen(up[k]));
  }
}

// In place, on states [rows, heads, dim] whose rows are `stride` apart. cos, sin [rows, dim], the signs in sin.
void rotate(element *states, const element *cos, const element *sin, int64_t rows, int64_t heads, int64_t dim,
            int64_t stride) {
  for (const int64_t half = dim / 2; rows--; states += stride, cos += dim, sin += dim)
    for (element *head = states; head < states + heads * dim; head += dim)
#pragma omp simd
      for (int64_t k = 0; k < half; k++) {
        const float low = widen(head[k]), high = widen(head[k + half]);
        head[k] = narrow(fmaf(low, widen(cos[k]), high * widen(sin[k])));
        head[k + half] = narrow(fmaf(high, widen(cos[k + half]), low * widen(sin[k + half])));
      }
}

// Attention

// A running softmax, for query heads that share one head of keys.
typedef struct {
  int64_t heads, dim;
  float *queries, *mixed;  // [heads, dim]
  float *highest, *total;  // [heads]
  float *scores;           // [heads, CHUNK]
  float *panel;            // [dim, PANEL]
  float *spare;            // [CHUNK, dim], and a panel's width more
} Softmax;

// The tokens that a query sees in one cache row. Those from `branch` on are drafts, which lie at `path`.
typedef struct { int64_t first, end, branch; const int64_t *path; } Span;

// Some of those tokens' keys or values, side by side in float32, where whole panels can be read.
INLINE const float *gathered(const Softmax *s, const element *row, Span span, int64_t first, int64_t count) {
  if (sizeof(element) == sizeof(float) && first + count <= span.branch && s->dim % PANEL == 0)
    return (const float *)row + first * s->dim;
  for (int64_t token = first; token < first + count; token++) {
    const element *source = row + (token < span.branch ? token : span.path[token - span.branch]) * s->dim;
    float *target = s->spare + (token - first) * s->dim;
#pragma omp simd
    for (int64_t k = 0; k < s->dim; k++) target[k] = widen(source[k]);
  }
  return s->spare;
}

// Turn a chunk's scores into weights, and scale down what came before if they raise the maximum.
INLINE void weigh(const Softmax *s, int64_t count) {
  const int64_t padded = CEIL_DIV(count, 8) * 8;
  for (int64_t h = 0; h < s->heads; h++) {
    float *scores = s->scores + h * CHUNK, highest = s->highest[h], total = 0;
    for (int64_t key = count; key < padded; key++) scores[key] = -INFINITY;
#pragma omp simd reduction(max : highest)
    for (int64_t key = 0; key < padded; key++) highest = MAX(scores[key], highest);
#pragma omp simd reduction(+ : total)
    for (int64_t key = 0; key < padded; key++) total += scores[key] = exponential(scores[key] - highest);
    const float kept = exponential(s->highest[h] - highest);
    s->highest[h] = highest, s->total[h] = s->total[h] * kept + total;
#pragma omp simd
    for (int64_t k = h * s->dim; k < (h + 1) * s->dim; k++) s->mixed[k] *= kept;
  }
}

static void absorb(const Softmax *s, const element *keys, const element *values, Span span) {
  for (int64_t first = span.first, dim = s->dim; first < span.end; first += CHUNK) {
    const int64_t count = MIN(CHUNK, span.end - first);
    const float *chunk = gathered(s, keys, span, first, count);
    Prefetch ahead = {(const char *)(values + first * dim), PANEL * sizeof(element)};
    for (int64_t key = 0; key < count; key += PANEL) {
      Prefetch next_keys = {(const char *)(keys + (first + key + PANEL) * dim), PANEL * sizeof(element)};
      transpose(chunk + key * dim, count - key, dim, s->panel, &next_keys);
      const Product p = {s->queries, s->panel, s->scores + key, dim, PANEL, CHUNK, dim, PANEL, 0, NULL};
      multiply(s->heads, 0, p, &ahead);
    }
    weigh(s, count);
    chunk = gathered(s, values, span, first, count);
    for (int64_t k = 0; k < dim; k += PANEL) {
      const Product p = {s->scores, chunk + k, s->mixed + k, CHUNK, dim, dim, count, MIN(PANEL, dim - k), 1, NULL};
      multiply(s->heads, 0, p, &(Prefetch){(const char *)chunk, 0});
    }
  }
}

typedef struct {
  int64_t token;
  int64_t prompt_row, prompt_length;
  int64_t row, slot;  // where the token's key and value are stored
  int64_t written;    // response tokens before it
  int64_t depth;      // how many of the last are drafts, itself included
} Place;

INLINE Span in_prompt(Place at, int64_t window) {
  return (Span){MAX(0, at.prompt_length + at.written + 1 - window), at.prompt_length, at.prompt_length, NULL};
}

INLINE Span in_response(Place at, int64_t window, const int64_t *paths, int64_t deepest) {
  const int64_t end = at.written + 1;
  return (Span){MAX(0, end - window), end, end - at.depth, paths + at.token * deepest};
}

// `count` of its heads, from `first` on.
INLINE Softmax part_of(Softmax s, int64_t first, int64_t count) {
  s.heads = count, s.queries += first * s.dim, s.mixed += first * s.dim, s.highest += first, s.total += first;
  return s;
}

// Store each token's key and value, and attend to its prompt and its response so far.
// query [tokens, heads, dim], key and value [tokens, kv_heads, dim], each with its own stride between tokens.
// The caches are [rows, kv_heads, capacity, dim], and the paths [tokens, deepest]. `places` are sorted by prompt.
void attend(int64_t threads, const element *query, const element *key, const element *value, int64_t query_stride,
            int64_t key_stride, int64_t value_stride, const element *prompt_keys, const element *prompt_values,
            int64_t prompt_capacity, element *keys, element *values, int64_t capacity, const Place *places,
            const int64_t *paths, int64_t deepest, element *outputs, int64_t tokens, int64_t heads,
            int64_t kv_heads, int64_t dim, int64_t window, float scale) {
  // A block of tokens that see the same part of a prompt reads its keys once. Every thread needs a few blocks.
  const int64_t group = heads / kv_heads, size = group * dim;
  const int64_t most = MAX(1, MIN(BLOCK_HEADS / group, tokens * kv_heads / (4 * threads)));
  int64_t starts[tokens + 1], blocks = 0;
  for (int64_t n = 0; n < tokens; n++)
    if (!n || n - starts[blocks - 1] == most || places[n].prompt_row != places[n - 1].prompt_row ||
        in_prompt(places[n], window).first != in_prompt(places[n - 1], window).first)
      starts[blocks++] = n;
  starts[blocks] = tokens;

#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (int64_t n = 0; n < tokens; n++)
      for (int64_t head = 0; head < kv_heads; head++) {
        const int64_t slot = ((places[n].row * kv_heads + head) * capacity + places[n].slot) * dim;
        memcpy(keys + slot, key + places[n].token * key_stride + head * dim, dim * sizeof(element));
        memcpy(values + slot, value + places[n].token * value_stride + head * dim, dim * sizeof(element));
      }
    _Alignas(64) float queries[most * size], mixed[most * size], highest[most * group], total[most * group];
    _Alignas(64) float scores[most * group * CHUNK], panel[dim * PANEL], spare[CHUNK * dim + PANEL];
#pragma omp for collapse(2) schedule(dynamic) nowait
    for (int64_t head = 0; head < kv_heads; head++)
      for (int64_t block = 0; block < blocks; block++) {
        const Place *members = places + starts[block];
        const int64_t count = starts[block + 1] - starts[block];
        for (int64_t m = 0; m < count; m++) {
          const element *source = query + members[m].token * query_stride + head * size;
#pragma omp simd
          for (int64_t k = 0; k < size; k++) queries[m * size + k] = scale * widen(source[k]);
        }
        memset(mixed, 0, count * size * sizeof(float));
        for (int64_t h = 0; h < count * group; h++) highest[h] = -INFINITY, total[h] = 0;
        const int64_t prompt = (members->prompt_row * kv_heads + head) * prompt_capacity * dim;
        const Softmax all = {count * group, dim, queries, mixed, highest, total, scores, panel, spare};
        absorb(&all, prompt_keys + prompt, prompt_values + prompt, in_prompt(*members, window));

        for (int64_t m = 0, sharing_end = 0, shared = 0; m < count; m++) {
          const Place at = members[m];
          const int64_t row = (at.row * kv_heads + head) * capacity * dim;
          Span span = in_response(at, window, paths, deepest);
          if (m == sharing_end) {  // a row's drafts read its whole chunks together, which changes no bit
            while (++sharing_end < count && members[sharing_end].row == at.row &&
                   in_response(members[sharing_end], window, paths, deepest).first == span.first) {}
            shared = MAX(0, span.branch - span.first) / CHUNK * CHUNK;
            const Softmax together = part_of(all, m * group, (sharing_end - m) * group);
            absorb(&together, keys + row, values + row, (Span){span.first, span.first + shared, span.branch, NULL});
          }
          const Softmax own = part_of(all, m * group, group);
          span.first += shared;
          absorb(&own, keys + row, values + row, span);
          element *output = outputs + at.token * heads * dim + head * size;
          for (int64_t h = 0; h < group; h++)
#pragma omp simd
            for (int64_t k = h * dim; k < (h + 1) * dim; k++) output[k] = narrow(own.mixed[k] / own.total[h]);
        }
      }
  }
}

// Whole layers

#ifdef FLOAT32
// The fields of these structs all have 8 bytes, as cpu_layers.py packs them.
typedef struct { const void *weights; const float *scales, *bias; int64_t features, is_packed; } Matrix;
typedef struct { const float *weight; double epsilon; } Norm;
typedef struct {
  Matrix qkv, out, gate_up, down;
  Norm before_attention, before_mlp, query, key;  // the last two may have no weight
  int64_t heads, kv_heads, window;
  double scale;
} Layer;
typedef struct { const float *prompt_keys, *prompt_values; float *keys, *values; } Cache;

static void project(int64_t threads, const float *inputs, Matrix m, float *scratch, float *outputs, int64_t rows,
                    int64_t width, int64_t add) {
  if (m.bias)  // only a product that is not added has one
    for (int64_t r = 0; r < rows; r++) memcpy(outputs + r * m.features, m.bias, m.features * sizeof(float));
  linear(threads, inputs, m.weights, m.scales, m.is_packed ? NULL : scratch, outputs, rows, width, m.features,
         m.features, add || m.bias);
}

// Run hidden [rows, width] through Llama-like layers, in place. `outputs` and `inputs` each have room for any
// product's outputs. `scratch` is as in `linear`, and the rest as in `rotate` and `attend`.
void layers(int64_t threads, const Layer *layer, const Cache *cache, int64_t count, float *hidden, float *outputs,
            float *inputs, float *scratch, const float *cos, const float *sin, const Place *places,
            const int64_t *paths, int64_t deepest, int64_t prompt_capacity, int64_t capacity, int64_t rows,
            int64_t width, int64_t dim) {
  for (; count--; layer++, cache++) {
    const int64_t heads = layer->heads, kv_heads = layer->kv_heads, stride = layer->qkv.features;
    float *key = outputs + heads * dim, *value = key + kv_heads * dim;
    rms_norm(hidden, layer->before_attention.weight, inputs, rows, width, layer->before_attention.epsilon);
    project(threads, inputs, layer->qkv, scratch, outputs, rows, width, 0);
    for (int64_t at = 0; layer->query.weight && at < rows * stride; at += stride) {
      rms_norm(outputs + at, layer->query.weight, outputs + at, heads, dim, layer->query.epsilon);
      rms_norm(key + at, layer->key.weight, key + at, kv_heads, dim, layer->key.epsilon);
    }
    rotate(outputs, cos, sin, rows, heads + kv_heads, dim, stride);
    attend(threads, outputs, key, value, stride, stride, stride, cache->prompt_keys, cache->prompt_values,
           prompt_capacity, cache->keys, cache->values, capacity, places, paths, deepest, inputs, rows, heads,
           kv_heads, dim, layer->window, layer->scale);
    project(threads, inputs, layer->out, scratch, hidden, rows, heads * dim, 1);
    rms_norm(hidden, layer->before_mlp.weight, inputs, rows, width, layer->before_mlp.epsilon);
    project(threads, inputs, layer->gate_up, scratch, outputs, rows, width, 0);
    swiglu(threads, outputs, inputs, rows, layer->gate_up.features / 2);
    project(threads, inputs, layer->down, scratch, hidden, rows, layer->gate_up.features / 2, 1);
  }
}
#endif
