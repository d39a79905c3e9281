# The kernels are compiled once for each instruction set, each time into a namespace of that name, and module.cpp
# chooses at run time. So there is no -march=native, and no -ffast-math, which would give up NaN and the order of sums.
nanobind_add_module(_native NOMINSIZE module.cpp indexing.cpp)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

function(add_instruction_set name sources)
  add_library(kernels_${name} OBJECT ${sources})
  set_target_properties(kernels_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(kernels_${name} PRIVATE INSTRUCTION_SET=${name})
  # The loops are vectorised and unrolled by hand, so -O3 would only lengthen the build.
  target_compile_options(kernels_${name} PRIVATE -O2 -ffp-contract=fast -Wno-psabi ${ARGN})
  target_link_libraries(kernels_${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

set(along_channels activation.cpp aggregate.cpp block_gat.cpp combine.cpp compact.cpp dense.cpp dropout.cpp)
add_instruction_set(portable "attention.cpp;${along_channels}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 "attention.cpp;${along_channels}" -mavx2 -mfma -mf16c)
  # Attention gives each lane an edge, and takes most of the build. Sixteen lanes would be half empty on most rows.
  add_instruction_set(avx512 "${along_channels}" -DWIDE_VECTORS -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
  target_compile_definitions(_native PRIVATE X86_KERNELS)
endif()

install(TARGETS _native LIBRARY DESTINATION halograph/kernels/cpu COMPONENT _native)
