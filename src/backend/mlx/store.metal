// Copies rows into an arena, one element for each thread. This file is both Metal and C++.

struct StoreParameters {
  long source_row_stride;  // in elements, as are the next two
  long source_col_stride;
  long target_row_stride;
  int has_source_rows;
  int has_target_rows;
  long source_rows_stride;
  long target_rows_stride;
};

template <typename T>
[[kernel]] void store_rows(const device T* source [[buffer(0)]],
                           const device int* source_rows [[buffer(1)]],
                           const device int* target_rows [[buffer(2)]],
                           device T* target [[buffer(3)]],
                           constant StoreParameters& p [[buffer(4)]],
                           uint3 at [[thread_position_in_grid]]) {
  const long col = at.x;
  const long row = at.y;
  const long from = p.has_source_rows != 0 ? long(source_rows[row * p.source_rows_stride]) : row;
  const long to = p.has_target_rows != 0 ? long(target_rows[row * p.target_rows_stride]) : row;
  target[to * p.target_row_stride + col] = source[from * p.source_row_stride + col * p.source_col_stride];
}
