// Causal attention. A task is one head of keys in one row of the batch, with the heads that share
// it. It holds the scores of one block of queries at a time, and makes them again for the gradient.

constexpr int64_t kBlock = 32;

// A task's inputs and results, copied into matrices that are padded with zeros.
class Head {
 public:
  Head(const Attention& work, int64_t task)
      : work_(work),
        row_(task / work.key_heads),
        key_head_(task % work.key_heads),
        length_(rounded_up(work.length, kBlock)),
        size_(rounded_up(work.size, 16)) {}

  void forward() {
    const View keys = by_columns(work_.k), values = by_rows(work_.v);
    const View q = matrix(kBlock, size_), mix = matrix(kBlock, size_);
    for (int64_t head = first_head(); head < first_head() + group(); ++head) {
      for (int64_t start = 0; start < length_; start += kBlock) {
        const int64_t first = first_key(start), count = start + kBlock - first;
        read(work_.q, work_.heads, head, start, kBlock, q);
        weigh(q, keys, start);
        multiply(weights_, values.from(first, 0), mix, kBlock, count, size_);
        write(work_.mix, work_.heads, head, start, kBlock, mix);
      }
    }
  }

  void backward() {
    const View keys = by_columns(work_.k), values = by_columns(work_.v), k = by_rows(work_.k);
    const View d_k = matrix(length_, size_), d_v = matrix(length_, size_);
    const View q = matrix(kBlock, size_), d_q = matrix(kBlock, size_), d_mix = matrix(kBlock, size_);
    const View d_scores = matrix(kBlock, length_ + 16);
    for (int64_t head = first_head(); head < first_head() + group(); ++head) {
      for (int64_t start = 0; start < length_; start += kBlock) {
        const int64_t first = first_key(start), count = start + kBlock - first;
        read(work_.q, work_.heads, head, start, kBlock, q);
        read(work_.d_mix, work_.heads, head, start, kBlock, d_mix);
        weigh(q, keys, start);
        multiply(weights_.transposed(), d_mix, d_v.from(first, 0), count, kBlock, size_, true);
        multiply(d_mix, values.from(0, first), d_scores, kBlock, size_, count);
        through_softmax(d_scores, count);
        multiply(d_scores.transposed(), q, d_k.from(first, 0), count, kBlock, size_, true);
        multiply(d_scores, k.from(first, 0), d_q, kBlock, count, size_);
        write(work_.d_q, work_.heads, head, start, kBlock, d_q);
      }
    }
    write(work_.d_k, work_.key_heads, key_head_, 0, length_, d_k);
    write(work_.d_v, work_.key_heads, key_head_, 0, length_, d_v);
  }

 private:
  int64_t group() const { return work_.heads / work_.key_heads; }
  int64_t first_head() const { return key_head_ * group(); }
  int64_t first_key(int64_t start) const {
    return std::max<int64_t>(start - work_.window + 1, 0) / kBlock * kBlock;
  }
  int64_t offset(int64_t heads, int64_t head, int64_t token) const {
    return ((row_ * work_.length + token) * heads + head) * work_.size;
  }

  // Of zeros.
  View matrix(int64_t rows, int64_t columns) {
    return {on_a_line(memory_.emplace_back(rows * columns + 16).data()), columns};
  }

  void read(const float* array, int64_t heads, int64_t head, int64_t start, int64_t count, View to) {
    for (int64_t i = 0; i < count; ++i) {
      if (start + i < work_.length) {
        std::copy_n(array + offset(heads, head, start + i), work_.size, to.row(i));
      } else {
        std::fill_n(to.row(i), work_.size, 0.f);
      }
    }
  }

  void write(float* array, int64_t heads, int64_t head, int64_t start, int64_t count, View from) {
    for (int64_t i = 0; i < std::min(count, work_.length - start); ++i) {
      std::copy_n(from.row(i), work_.size, array + offset(heads, head, start + i));
    }
  }

  View by_rows(const float* array) {
    const View rows = matrix(length_, size_);
    read(array, work_.key_heads, key_head_, 0, length_, rows);
    return rows;
  }

  // Rows a power of two apart would compete for the same lines of the cache.
  View by_columns(const float* array) {
    const View columns = matrix(size_, length_ + 16);
    float* first = const_cast<float*>(array) + offset(work_.key_heads, key_head_, 0);
    copy(View{first, 1, work_.key_heads * work_.size}, columns, work_.size, work_.length);
    return columns;
  }

  // Each token's place, and below that its segment.
  View token_table() {
    const View table = matrix(2, length_);
    std::iota(table.row(0), table.row(1), 0.f);
    std::copy_n(work_.segments + row_ * work_.length, work_.length, table.row(1));
    return table;
  }

  // The softmax of the scores of the queries from `start`, over the keys from their first.
  void weigh(View q, View keys, int64_t start) {
    const int64_t first = first_key(start), count = start + kBlock - first;
    const float *places = tokens_.row(0) + first, *segments = tokens_.row(1) + first;
    const float scale = scale_ * 1.44269504f;  // For powers of 2, not of e.
    multiply(q, keys.from(0, first), weights_, kBlock, size_, count);
    for (int64_t i = 0; i < kBlock; ++i) {
      float* row = weights_.row(i);
      const float place = start + i, too_far = start + i - work_.window;
      const float segment = tokens_.row(1)[start + i];
      const Floats hidden = splat(-INFINITY);
      Floats most = hidden, sum = {};
      for (int64_t j = 0; j < count; j += kLanes) {
        Floats score = at(segments + j) == segment ? at(row + j) * scale : hidden;
        score = at(places + j) <= place ? score : hidden;
        score = at(places + j) > too_far ? score : hidden;
        most = score > most ? score : most;
        at(row + j) = score;
      }
      const float top = largest(most);
      for (int64_t j = 0; j < count; j += kLanes) sum += at(row + j) = power_of_two(at(row + j) - top);
      const float share = 1 / total(sum);
      for (int64_t j = 0; j < count; j += kLanes) at(row + j) *= share;
    }
  }

  // From the gradient of the weights to that of the products of queries and keys.
  void through_softmax(View gradient, int64_t count) {
    for (int64_t i = 0; i < kBlock; ++i) {
      float *row = gradient.row(i), *weights = weights_.row(i);
      Floats sum = {};
      for (int64_t j = 0; j < count; j += kLanes) sum += at(row + j) * at(weights + j);
      const float mean = total(sum);
      for (int64_t j = 0; j < count; j += kLanes) {
        at(row + j) = at(weights + j) * (at(row + j) - mean) * scale_;
      }
    }
  }

  const Attention& work_;
  const int64_t row_, key_head_, length_, size_;
  const float scale_ = 1 / std::sqrt(static_cast<float>(work_.size));
  std::vector<std::vector<float>> memory_;
  const View tokens_ = token_table();
  const View weights_ = matrix(kBlock, length_ + 16);
};

void attend(const Attention& work, int64_t task) { Head(work, task).forward(); }
void attend_backward(const Attention& work, int64_t task) { Head(work, task).backward(); }
