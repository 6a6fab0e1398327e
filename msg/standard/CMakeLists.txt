# Generates one of the standard message packages that PyPI lacks. Only setup.py uses this:
# it copies this file beside a package's definitions. A ROS install brings its own.
cmake_minimum_required(VERSION 3.22)
project(${PACKAGE})

find_package(ament_cmake REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(std_msgs REQUIRED)

file(GLOB definitions RELATIVE ${PROJECT_SOURCE_DIR} msg/*.msg)
rosidl_generate_interfaces(${PROJECT_NAME} ${definitions} DEPENDENCIES geometry_msgs std_msgs)
include(${WHEEL_FIXES})

ament_package()
