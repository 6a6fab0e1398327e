<?xml version="1.0" encoding="UTF-8"?>
<!-- Cyclone DDS asks for a receive buffer that is smaller than one cloud. The kernel grants no
     more than net.core.rmem_max, which `calib-perception doctor` checks. No minimum is set,
     since Cyclone would refuse to start below it. -->
<CycloneDDS xmlns="https://cdds.io/config">
  <Domain Id="any">
    <Internal>
      <SocketReceiveBufferSize max="32MiB"/>
      <Watermarks><WhcHigh>8MiB</WhcHigh></Watermarks>
    </Internal>
  </Domain>
</CycloneDDS>
