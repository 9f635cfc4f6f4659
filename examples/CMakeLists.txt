add_executable(example_train train.cpp)
target_link_libraries(example_train PRIVATE tenfuse::tenfuse)

if(TARGET tenfuse_cli11)
  add_executable(example_gpt2 gpt2/config.cpp gpt2/decoding.cpp gpt2/main.cpp gpt2/model.cpp)
  target_link_libraries(example_gpt2 PRIVATE tenfuse::tenfuse tenfuse_cli11 tenfuse_json)
  target_compile_options(example_gpt2 PRIVATE $<$<CONFIG:Release>:-Os>)
endif()
