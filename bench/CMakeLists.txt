add_executable(all_reduce_instep all_reduce_instep.cpp)
target_link_libraries(all_reduce_instep PRIVATE instep_collective)

# FindMPI knows one MPI for each build, so each is reached through its own compiler wrapper.
separate_arguments(release_flags UNIX_COMMAND "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_RELEASE}")
foreach(mpi openmpi mpich)
  find_program(MPICXX_${mpi} mpicxx.${mpi})
  if(MPICXX_${mpi})
    set(program ${CMAKE_CURRENT_BINARY_DIR}/all_reduce_${mpi})
    add_custom_command(
      OUTPUT ${program}
      COMMAND ${MPICXX_${mpi}} -std=c++20 ${release_flags} -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX
              ${CMAKE_CURRENT_SOURCE_DIR}/all_reduce_mpi.cpp -o ${program}
      DEPENDS all_reduce_mpi.cpp timing.hpp
      VERBATIM)
    add_custom_target(bench_${mpi} ALL DEPENDS ${program})
  endif()
endforeach()

add_executable(many_hosts many_hosts.cpp)
target_include_directories(many_hosts PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
target_link_libraries(many_hosts PRIVATE instep_cluster)
