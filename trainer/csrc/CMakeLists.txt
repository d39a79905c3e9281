nanobind_add_module(_sampler NOMINSIZE sampler.cpp)
target_link_libraries(_sampler PRIVATE OpenMP::OpenMP_CXX)
install(TARGETS _sampler LIBRARY DESTINATION halograph/trainer COMPONENT _sampler)
