<?xml version="1.0" encoding="UTF-8"?>
<!--
  Fast DDS with room for whole images. A sender writes into its own shared memory segment, and the default
  of 512 KiB holds half of one 640x480 frame, so this profile does its work in the camera's process.
  Other machines are reached over UDP as before, and discovery is left to ROS_AUTOMATIC_DISCOVERY_RANGE.
-->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>network</transport_id>
      <type>UDPv4</type>
      <receiveBufferSize>67108864</receiveBufferSize>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="groot_thor_ros" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>shared_memory</transport_id>
        <transport_id>network</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
