#include "text/normalizer.h"

#include "text/unicode.h"

namespace ferrule::text {
namespace {

Normalizer::Step to_form(NormalForm form) {
  return [form](std::string_view text, Place, const GrowthLimit&) { return normalized(text, form); };
}

Normalizer::Step make_step(const Component& step) {
  const std::string type = step.type();
  if (type == "NFC") return to_form(NormalForm::NFC);
  if (type == "NFD") return to_form(NormalForm::NFD);
  if (type == "NFKC") return to_form(NormalForm::NFKC);
  if (type == "NFKD") return to_form(NormalForm::NFKD);
  if (type == "Prepend") {
    return [prefix = step.text("prepend")](std::string_view text, Place place, const GrowthLimit&) {
      return std::string(text.empty() || place == Place::Continuation ? "" : prefix).append(text);
    };
  }
  if (type == "Replace") {
    return [pattern = step.pattern(), content = step.text("content")](std::string_view text, Place,
                                                                      const GrowthLimit& limit) {
      return pattern.replace_all(text, content, limit);
    };
  }
  throw step.unsupported();
}

}  // namespace

Normalizer::Normalizer(const Json& file) {
  for (const Component& step : Component::steps(file, "normalizer", "normalizers")) steps_.push_back(make_step(step));
}

std::string Normalizer::apply(std::string_view text, Place place) const {
  std::string result(text);
  const GrowthLimit limit("normalizer", text.size());
  for (const Step& step : steps_) {
    result = step(result, place, limit);
    limit.check(result.size());
  }
  return result;
}

}  // namespace ferrule::text
