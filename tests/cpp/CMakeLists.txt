find_package(GTest REQUIRED)

# One program for each folder of src/instep that has tests.
foreach(layer IN LISTS layers)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "${INSTEP_SKIPPED_TESTS}")
  if(sources)
    add_executable(${layer}_test ${sources})
    compile_together(${layer}_test)
    # The tests' own code compiles in half the time at -O1.
    target_compile_options(${layer}_test PRIVATE -O1)
    target_include_directories(${layer}_test PRIVATE .)
    target_link_libraries(${layer}_test PRIVATE instep_${layer} GTest::gtest_main)
    add_test(NAME ${layer} COMMAND ${layer}_test --gtest_brief=1)
    set_tests_properties(${layer} PROPERTIES TIMEOUT 300)
  endif()
endforeach()
