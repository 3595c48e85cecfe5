#pragma once

#include <variant>

#include "backend/kernels/attention.h"
#include "backend/kernels/basic.h"
#include "backend/kernels/elementwise.h"
#include "backend/kernels/experts.h"
#include "backend/kernels/latent.h"
#include "backend/kernels/logits.h"
#include "backend/kernels/matmul.h"
#include "backend/kernels/norm.h"
#include "backend/kernels/optimizer.h"
#include "backend/kernels/recurrent.h"
#include "backend/kernels/rope.h"
#include "backend/kernels/rows.h"
#include "backend/kernels/sampling.h"

namespace ferrule {

// One call on a device, as plain data: it can be listed, compared, counted and captured.
//
// Unless a kernel says otherwise, its float tensors share one type (float32, bfloat16 or float16), arithmetic
// is in float32, outputs do not overlap inputs, and any size from 1, stride and element alignment works.
// Shapes were checked by the op that made the call.
using Kernel =
    std::variant<kernel::Matmul, kernel::Lora, kernel::LoraBackward,                             //
                 kernel::Zero, kernel::Copy, kernel::Add, kernel::Dropout,                       //
                 kernel::Activate, kernel::ActivateBackward,                                     //
                 kernel::GatherRows, kernel::ScatterAddRows, kernel::SumRows, kernel::MoveRows,  //
                 kernel::AddRmsNorm, kernel::AddRmsNormBackward,                                 //
                 kernel::RopeTable, kernel::NormRope, kernel::NormRopeBackward,                  //
                 kernel::Attention, kernel::AttentionBackward, kernel::PagedAttention,           //
                 kernel::RotateHeads, kernel::LayerNorm, kernel::HeadMatmul, kernel::StoreKeyRows, kernel::ChooseKeys,
                 kernel::LatentAttention, kernel::LatentAttentionBackward,  //
                 kernel::Route, kernel::RouteBackward, kernel::SortChoices, kernel::GroupedMatmul,
                 kernel::GroupedOuterProduct, kernel::CombineChoices, kernel::CombineChoicesBackward,         //
                 kernel::Map, kernel::SumColumns, kernel::Softmax, kernel::MarkColumns, kernel::NumberUnits,  //
                 kernel::TokenLogProbs, kernel::DistilledScores, kernel::SampleTokens, kernel::SumSquares,
                 kernel::AdamW, kernel::PackColumns, kernel::GatedRmsNorm, kernel::GatedRmsNormBackward,
                 kernel::CausalConv, kernel::CausalConvBackward, kernel::GatedDelta, kernel::GatedDeltaBackward,
                 kernel::AddNormed, kernel::GatedGroupNorm, kernel::GatedGroupNormBackward, kernel::SelectiveScan,
                 kernel::SelectiveScanBackward>;

}  // namespace ferrule
