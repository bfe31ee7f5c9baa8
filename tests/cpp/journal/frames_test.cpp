// Which frame of a stack is the user's.

#include "instep/journal/frames.hpp"

#include <gtest/gtest.h>

namespace instep::journal {
namespace {

std::string file_shown(const std::vector<Frame>& stack) {
  const Interpreter interpreter{.library_folders = {"/usr/lib/python3/", "/venv/bin/tune"}};
  const Frame* frame = interpreter.users_frame(stack);
  return frame == nullptr ? "none" : frame->file;
}

Frame installed(const std::string& file, const std::string& function = "") {
  return {"/venv/site-packages/" + file, function};
}

TEST(UsersFrame, OwnCodeComesBeforeAPackageAndThatBeforeAFramework) {
  std::vector<Frame> stack{installed("torch/nn/module.py"),
                           {"/usr/lib/python3/contextlib.py"},
                           installed("accelerate/accelerator.py"),
                           installed("transformers/trainer.py"),
                           installed("tuner/loop.py"),
                           installed("tuner/cli.py"),
                           {"/venv/bin/tune"},
                           {"/venv/bin/tune_more.py"}};
  EXPECT_EQ(file_shown(stack), "/venv/bin/tune_more.py");
  stack.pop_back();
  EXPECT_EQ(file_shown(stack), installed("tuner/loop.py").file);
  stack.resize(4);
  EXPECT_EQ(file_shown(stack), installed("accelerate/accelerator.py").file);
  stack.resize(2);
  EXPECT_EQ(file_shown(stack), "none");
}

TEST(UsersFrame, GeneratedCodeIsNotTheUsersWhereverItsCacheIs) {
  const std::string module = "cab" + std::string(49, 'x') + ".py";
  EXPECT_EQ(file_shown({{"<eval_with_key>.3"}, {"/scratch/ab/" + module}, {"/me/train.py"}}), "/me/train.py");
  EXPECT_EQ(file_shown({{"/me/" + module}, {"/me/train.py"}}), "/me/" + module);
}

TEST(UsersFrame, ACompiledFunctionGivesWayToItsCaller) {
  std::vector<Frame> stack{installed("torch/_dynamo/eval_frame.py", "_fn"),
                           {"/me/compiled.py"},
                           installed("torch/_dynamo/eval_frame.py", "compile_wrapper"),
                           {"/me/caller.py"},
                           {"/me/main.py"}};
  EXPECT_EQ(file_shown(stack), "/me/caller.py");
  stack.resize(3);
  EXPECT_EQ(file_shown(stack), "/me/compiled.py");
}

}  // namespace
}  // namespace instep::journal
