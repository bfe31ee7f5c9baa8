#include "instep/supervisor/output/outlet.hpp"
#include "relay_fixture.hpp"

namespace instep::supervisor::relay_test {
namespace {

using RotationTest = RelayTest;

TEST_F(RotationTest, AFullLogIsSetAsideAtTheEndOfALineAndThreeAreKept) {
  output::LogFiles files(6);
  for (const char* text : {"oldest\n", "third.\n", "second", "\n", "a\n", "first\n", "now\n"}) {
    ASSERT_FALSE(files.append_some(path("log"), text).error);
  }
  EXPECT_EQ(contents(path("log")), "now\n");
  EXPECT_EQ(contents(path("log.1")), "a\nfirst\n");
  EXPECT_EQ(contents(path("log.2")), "second\n");
  EXPECT_EQ(contents(path("log.3")), "third.\n");
  EXPECT_FALSE(std::filesystem::exists(path("log.4")));
}

}  // namespace
}  // namespace instep::supervisor::relay_test
