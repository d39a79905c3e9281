nanobind_add_module(_sampler NOMINSIZE sampler.cpp typed_sampler.cpp)
target_link_libraries(_sampler PRIVATE OpenMP::OpenMP_CXX)
install(TARGETS _sampler LIBRARY DESTINATION halograph/trainer COMPONENT _sampler)

# Apart from the sampler, and without OpenMP, as the planner loads it without torch.
nanobind_add_module(_routing NOMINSIZE routing.cpp)
install(TARGETS _routing LIBRARY DESTINATION halograph/trainer COMPONENT _routing)
