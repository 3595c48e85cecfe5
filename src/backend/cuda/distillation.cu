#include "backend/cuda/logits.cuh"

namespace ferrule::cuda {
namespace {

using kernel::Divergence;

// log((e^a + e^b) / 2)
__device__ float log_of_mean(float a, float b) { return fmaxf(a, b) + logf(0.5F + 0.5F * expf(-fabsf(a - b))); }

template <int N>
__device__ Floats<N> scaled(Floats<N> values, float scale) {
  for (int i = 0; i < N; ++i) values[i] *= scale;
  return values;
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxLogitThreads) distilled_scores_kernel(kernel::DistilledScores call) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const int cols = static_cast<int>(call.student.logits.cols);
  const int first = threadIdx.x * N;
  const int step = blockDim.x * N;
  T* logits = at<T>(call.student.logits, row);
  const T* taught = at<T>(call.teacher_logits, row);
  float* score = at<float>(call.student.log_probs, 0, row);
  const int target = int_at(call.student.targets, row);
  const bool wants_gradient = call.student.weights.data != nullptr;
  if (target < 0) {
    if (threadIdx.x == 0) *score = 0;
    for (int col = first; wants_gradient && col < cols; col += step) store(logits + col, Floats<N>{});
    return;
  }

  const float cap = call.student.soft_cap;
  const auto own_at = [&](int col) { return soft_capped(load<N>(logits + col), cap); };
  const auto taught_at = [&](int col) { return soft_capped(load<N>(taught + col), call.teacher_soft_cap); };
  const float chosen = soft_capped(load<1>(logits + target), cap)[0];
  const auto [divergence, temperature, share] = call.rule;
  const float scale = 1 / temperature;
  Divisor<T> hard;
  Divisor<T> student;
  Divisor<T> teacher;
  for (int col = first; col < cols; col += step) {
    const Floats<N> own = own_at(col);
    hard.add(own);
    student.add(scaled(own, scale));
    teacher.add(scaled(taught_at(col), scale));
  }
  hard = hard.of_block();
  student = student.of_block();
  teacher = teacher.of_block();

  const bool mixed = divergence == Divergence::JensenShannon;
  float of_teacher = 0;
  float of_student = 0;
  for (int col = first; col < cols; col += step) {
    const Floats<N> own = own_at(col);
    const Floats<N> other = taught_at(col);
    for (int i = 0; i < N; ++i) {
      const float s = student.log_share(own[i] * scale);
      const float t = teacher.log_share(other[i] * scale);
      const float model = mixed ? log_of_mean(s, t) : s;
      of_teacher += exp_for<T>(t) * ((divergence == Divergence::CrossEntropy ? 0 : t) - model);
      if (mixed) of_student += exp_for<T>(s) * (s - model);
    }
  }
  of_teacher = reduce_block(of_teacher);
  of_student = reduce_block(of_student);
  const float soft = mixed ? (of_teacher + of_student) / 2 : of_teacher;
  if (threadIdx.x == 0) *score = (1 - share) * hard.log_share(chosen) - share * temperature * temperature * soft;
  if (!wants_gradient) return;

  const float weight = *at<float>(call.student.weights, 0, row);
  for (int col = first; col < cols; col += step) {
    Floats<N> own = own_at(col);
    const Floats<N> other = taught_at(col);
    for (int i = 0; i < N; ++i) {
      const float s = student.log_share(own[i] * scale);
      const float t = teacher.log_share(other[i] * scale);
      const float slope =
          mixed ? 0.5F * exp_for<T>(s) * (s - log_of_mean(s, t) - of_student) : exp_for<T>(s) - exp_for<T>(t);
      const float missed = exp_for<T>(hard.log_share(own[i])) - (col + i == target ? 1 : 0);
      own[i] =
          (cap != 0 ? soft_cap_slope(own[i], cap) : 1) * weight * (share * temperature * slope + (1 - share) * missed);
    }
    store(logits + col, own);
  }
}

}  // namespace

void enqueue(Context& context, const kernel::DistilledScores& call) {
  const Tensor& logits = call.student.logits;
  with_packs(logits.dtype, packed(logits, call.teacher_logits), [&]<class T>(T, auto width) {
    launch(context, distilled_scores_kernel<T, width()>, logits_grid(logits, width), call);
  });
}

}  // namespace ferrule::cuda
