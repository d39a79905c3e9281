# The kernels are compiled once for each instruction set, each time into a namespace of that name, and module.cpp
# chooses at run time. So there is no -march=native, and no -ffast-math, which would give up NaN and the order of sums.
nanobind_add_module(_native NOMINSIZE module.cpp indexing.cpp)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT aggregate.cpp attention.cpp dense.cpp dropout.cpp)
  set_target_properties(kernels_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(kernels_${name} PRIVATE INSTRUCTION_SET=${name})
  # The loops are vectorised and unrolled by hand, so -O3 would only lengthen the build.
  target_compile_options(kernels_${name} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  target_link_libraries(kernels_${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(_native PRIVATE HAVE_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION halograph/kernels/cpu COMPONENT _native)
