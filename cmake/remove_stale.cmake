# An earlier install may have left a library that is now missing, or the other way round.
foreach(name cpu cuda)
  set(folder "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/ort_ops/lib")
  file(REMOVE "${folder}/libort_ops_${name}.so" "${folder}/${name}.missing.txt")
endforeach()
