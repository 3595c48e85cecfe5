#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace ferrule::data {

// How the records of a data set were read, so that the user can see a wrong choice before it is trained.
class Survey {
 public:
  void add(const std::string& layout, const std::vector<std::string>& left_out, bool labelled_bad);
  // Prints the layouts, the fields that were left out, and the count of answers that are labelled as bad.
  void report(const std::string& name) const;

  size_t labelled_bad() const { return labelled_bad_; }

 private:
  std::map<std::string, size_t> layouts_;
  std::map<std::string, size_t> left_out_;
  size_t records_ = 0;
  size_t labelled_bad_ = 0;
};

}  // namespace ferrule::data
