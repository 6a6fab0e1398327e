cmake_minimum_required(VERSION 3.22)
project(calib_perception)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(std_msgs REQUIRED)

file(GLOB definitions CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} msg/*.msg)
rosidl_generate_interfaces(${PROJECT_NAME} ${definitions} DEPENDENCIES geometry_msgs std_msgs)
include(cmake/ros_wheels.cmake)

# rosidl has already installed a Python package of this name, so the sources are installed over it.
# Its empty __init__.py is removed first, because install() skips a file with a similar timestamp.
set(python_package ${PYTHON_INSTALL_DIR}/${PROJECT_NAME})
if(NOT AMENT_CMAKE_SYMLINK_INSTALL)
  install(CODE "file(REMOVE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${python_package}/__init__.py\")")
endif()
install(DIRECTORY ${PROJECT_NAME}/ DESTINATION ${python_package}
  PATTERN "__pycache__" EXCLUDE PATTERN "*.pyc" EXCLUDE)

install(
  PROGRAMS scripts/bag_inspector scripts/bag_player scripts/calib-perception scripts/calibrator
    scripts/camera_detector scripts/corner_case_monitor scripts/lidar_detector scripts/recorder
  DESTINATION lib/${PROJECT_NAME})
# ament's setup scripts put bin on the PATH.
install(PROGRAMS scripts/calib-perception DESTINATION bin)
install(DIRECTORY config launch DESTINATION share/${PROJECT_NAME}
  PATTERN "__pycache__" EXCLUDE PATTERN "*.pyc" EXCLUDE)
install(DIRECTORY msg/standard DESTINATION share/${PROJECT_NAME}/msg)

ament_export_dependencies(rosidl_default_runtime)
ament_package()
