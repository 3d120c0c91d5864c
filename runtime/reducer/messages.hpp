// What a Reducer tells the user when the ranks' loops are out of step.
#pragma once

#include <string_view>

namespace roundel::reducer::messages {

inline constexpr std::string_view kDeferred =
    "backward() could not wait for the reduced gradients, because another rank is waiting for this "
    "one elsewhere: it skipped backward() and called a collective, ran fewer passes, or makes its "
    "calls in another order. {}. Run backward() on every rank, before any collective that follows "
    "it.";
// The three consequences that fill the gap in kDeferred.
inline constexpr std::string_view kEndsInStep =
    "The reduction will end in step(), and gradients are not valid until then";
inline constexpr std::string_view kScalerSeesUnreduced =
    "A GradScaler would then look for overflow in unreduced gradients, and the ranks could "
    "disagree on skipping the step";
inline constexpr std::string_view kChangedInFlight =
    "The gradients were then changed (clipped, cleared or added to) while they were still being "
    "reduced";

inline constexpr const char* kInterrupted =
    "an earlier backward() or step() was interrupted while the gradients were being reduced, and "
    "this backward pass has added to them in the meantime. After an interruption, call "
    "optimizer.synchronize() and clear the gradients";

inline constexpr const char* kScalerSkippedStep =
    "this rank called step() before its accumulation was complete, while another went on to other "
    "work: its GradScaler has probably skipped the step for an overflow that only it could see. "
    "With a GradScaler, run the same number of backward passes on every rank, and call "
    "optimizer.synchronize() before the scaler's step() where an accumulation may be incomplete.";

inline constexpr const char* kSteppedPartWay =
    "this rank called step() part-way through an accumulation, while another went on to a "
    "collective (for example in SyncBatchNorm or for logging), and each waits for the other. With "
    "uneven batches, call join() first and step() after it";

inline constexpr std::string_view kNoFirstStep =
    "{} cannot take its first step: every rank is waiting, and not all of them for this optimizer. "
    "On this rank it has {} parameter(s), of which '{}' is first. Check that every rank builds the "
    "same model and makes the same calls. If two optimizers have the same parameter names, give "
    "them different ones, or wrap them with root_rank=";

inline constexpr const char* kNotInTheSameStep =
    "this rank cleared its gradients and ran backward() again, while another kept its own and went "
    "on to step() or join(), so they are not in the same step. Make the same calls on every rank; "
    "before join(), clear gradients that no step will use";

inline constexpr const char* kShareIsLost =
    "another rank ran fewer backward passes than this one, in the first step in which this "
    "optimizer's gradients were accumulated, so part of the accumulated gradient is lost. Declare "
    "the accumulation with backward_passes_per_step or no_sync()";

inline constexpr const char* kLeaderHasJoined =
    "a rank ran more backward passes than those that are taking this step, and then called join(), "
    "so none of the ranks in step() has the complete gradients. Accumulate with "
    "backward_passes_per_step or no_sync(), or call step() before join()";

inline constexpr const char* kSparseBeforeJoin =
    "join() cannot hand over this rank's unreduced sparse gradients, since the other ranks are "
    "waiting for this one in another collective; call step() or zero_grad() first";

inline constexpr const char* kLongFirstStep =
    "the run was resumed part-way through an accumulation, and its first step has had more than "
    "backward_passes_per_step passes. enumerate(loader) starts at 0 again after a resume. To step "
    "after the same batches as an uninterrupted run, count the batches and save that count in the "
    "checkpoint.";

}  // namespace roundel::reducer::messages
