# For `find_package(quantern)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/quantern)
install(TARGETS quantern EXPORT quantern-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/quantern TYPE INCLUDE)
install(EXPORT quantern-targets NAMESPACE quantern:: DESTINATION ${package_folder})
configure_package_config_file(cmake/quantern-config.cmake.in quantern-config.cmake
  INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(quantern-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/quantern-config.cmake
  ${PROJECT_BINARY_DIR}/quantern-config-version.cmake
  DESTINATION ${package_folder})
