nanobind_add_module(_sampler NOMINSIZE sampler.cpp typed_sampler.cpp)
target_link_libraries(_sampler PRIVATE OpenMP::OpenMP_CXX)
install(TARGETS _sampler LIBRARY DESTINATION halograph/trainer COMPONENT _sampler)

# Apart from the sampler, and without OpenMP, as the planner loads it without torch.
nanobind_add_module(_routing NOMINSIZE routing.cpp)
install(TARGETS _routing LIBRARY DESTINATION halograph/trainer COMPONENT _routing)

# The same holds for the survey of features.
nanobind_add_module(_packing NOMINSIZE packing.cpp)
install(TARGETS _packing LIBRARY DESTINATION halograph/trainer COMPONENT _packing)

find_package(Threads REQUIRED)
nanobind_add_module(_mesh NOMINSIZE mesh.cpp)
target_link_libraries(_mesh PRIVATE Threads::Threads)
install(TARGETS _mesh LIBRARY DESTINATION halograph/trainer COMPONENT _mesh)
