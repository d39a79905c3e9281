nanobind_add_module(_graph NOMINSIZE module.cpp ingest.cpp rows.cpp cluster.cpp refine.cpp)
install(TARGETS _graph LIBRARY DESTINATION halograph/tasks COMPONENT _graph)
