ferrule_layer(check USES backend FOLDERS cases)
# Its own code only makes inputs and compares outputs.
target_compile_options(ferrule_check PRIVATE -O1)
