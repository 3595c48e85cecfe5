#include "generate/border.h"

#include "ranks/group.h"
#include "ranks/linked_gpus.h"

namespace ferrule {
namespace {

bool is_linked(const Group& group, int rank) { return group.gpus != nullptr && group.gpus->reaches(rank); }

}  // namespace

void Border::send(Group& group, Stream& stream, std::span<const Tensor> parts) {
  const int next = group.rank() + 1;
  std::vector<Tensor> present;
  Border border;
  for (const Tensor& part : parts) {
    border.present_.push_back(part ? 1 : 0);
    if (part) present.push_back(part);
  }
  if (is_linked(group, next)) {
    group.send(next, border);
    return group.gpus->send(next, present);
  }
  for (const Tensor& part : present) stream.download(border.rows_.emplace_back(part.bytes(), '\0').data(), part);
  group.send(next, border);
}

Border Border::await(Group& group) {
  auto border = group.receive<Border>(group.rank() - 1, Group::Wait::Idle);
  border.group_ = &group;
  return border;
}

void Border::take(Stream& stream, std::span<const Tensor> present) const {
  const int previous = group_->rank() - 1;
  if (is_linked(*group_, previous)) return stream.on_host([&] { group_->gpus->receive(previous, present); });
  for (size_t i = 0; i < present.size(); ++i) stream.upload(present[i], rows_.at(i).data());
}

}  // namespace ferrule
