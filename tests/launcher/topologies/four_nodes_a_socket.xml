<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
 <object type="Machine" os_index="0" cpuset="0x0000ffff" complete_cpuset="0x0000ffff" allowed_cpuset="0x0000ffff" nodeset="0x000000ff" complete_nodeset="0x000000ff" allowed_nodeset="0x000000ff">
  <object type="Package" os_index="0" cpuset="0x000000ff" complete_cpuset="0x000000ff" nodeset="0x0000000f" complete_nodeset="0x0000000f">
   <object type="Group" cpuset="0x00000003" complete_cpuset="0x00000003" nodeset="0x00000001" complete_nodeset="0x00000001" kind="10" subkind="0">
    <object type="NUMANode" os_index="0" cpuset="0x00000003" complete_cpuset="0x00000003" nodeset="0x00000001" complete_nodeset="0x00000001"/>
    <object type="Core" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001">
     <object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001"/>
    </object>
    <object type="Core" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001">
     <object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001"/>
    </object>
   </object>
   <object type="Group" cpuset="0x0000000c" complete_cpuset="0x0000000c" nodeset="0x00000002" complete_nodeset="0x00000002" kind="10" subkind="0">
    <object type="NUMANode" os_index="1" cpuset="0x0000000c" complete_cpuset="0x0000000c" nodeset="0x00000002" complete_nodeset="0x00000002"/>
    <object type="Core" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000002" complete_nodeset="0x00000002">
     <object type="PU" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000002" complete_nodeset="0x00000002"/>
    </object>
    <object type="Core" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000002" complete_nodeset="0x00000002">
     <object type="PU" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000002" complete_nodeset="0x00000002"/>
    </object>
    <object type="PCIDev" pci_busid="0000:47:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1"/>
    <object type="PCIDev" pci_busid="0000:4e:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1"/>
   </object>
   <object type="Group" cpuset="0x00000030" complete_cpuset="0x00000030" nodeset="0x00000004" complete_nodeset="0x00000004" kind="10" subkind="0">
    <object type="NUMANode" os_index="2" cpuset="0x00000030" complete_cpuset="0x00000030" nodeset="0x00000004" complete_nodeset="0x00000004"/>
    <object type="Core" os_index="4" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x00000004" complete_nodeset="0x00000004">
     <object type="PU" os_index="4" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x00000004" complete_nodeset="0x00000004"/>
    </object>
    <object type="Core" os_index="5" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x00000004" complete_nodeset="0x00000004">
     <object type="PU" os_index="5" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x00000004" complete_nodeset="0x00000004"/>
    </object>
   </object>
   <object type="Group" cpuset="0x000000c0" complete_cpuset="0x000000c0" nodeset="0x00000008" complete_nodeset="0x00000008" kind="10" subkind="0">
    <object type="NUMANode" os_index="3" cpuset="0x000000c0" complete_cpuset="0x000000c0" nodeset="0x00000008" complete_nodeset="0x00000008"/>
    <object type="Core" os_index="6" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x00000008" complete_nodeset="0x00000008">
     <object type="PU" os_index="6" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x00000008" complete_nodeset="0x00000008"/>
    </object>
    <object type="Core" os_index="7" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x00000008" complete_nodeset="0x00000008">
     <object type="PU" os_index="7" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x00000008" complete_nodeset="0x00000008"/>
    </object>
    <object type="PCIDev" pci_busid="0000:07:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1"/>
    <object type="PCIDev" pci_busid="0000:0f:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1"/>
   </object>
  </object>
  <object type="Package" os_index="1" cpuset="0x0000ff00" complete_cpuset="0x0000ff00" nodeset="0x000000f0" complete_nodeset="0x000000f0">
   <object type="Group" cpuset="0x00000300" complete_cpuset="0x00000300" nodeset="0x00000010" complete_nodeset="0x00000010" kind="10" subkind="0">
    <object type="NUMANode" os_index="4" cpuset="0x00000300" complete_cpuset="0x00000300" nodeset="0x00000010" complete_nodeset="0x00000010"/>
    <object type="Core" os_index="8" cpuset="0x00000100" complete_cpuset="0x00000100" nodeset="0x00000010" complete_nodeset="0x00000010">
     <object type="PU" os_index="8" cpuset="0x00000100" complete_cpuset="0x00000100" nodeset="0x00000010" complete_nodeset="0x00000010"/>
    </object>
    <object type="Core" os_index="9" cpuset="0x00000200" complete_cpuset="0x00000200" nodeset="0x00000010" complete_nodeset="0x00000010">
     <object type="PU" os_index="9" cpuset="0x00000200" complete_cpuset="0x00000200" nodeset="0x00000010" complete_nodeset="0x00000010"/>
    </object>
   </object>
   <object type="Group" cpuset="0x00000c00" complete_cpuset="0x00000c00" nodeset="0x00000020" complete_nodeset="0x00000020" kind="10" subkind="0">
    <object type="NUMANode" os_index="5" cpuset="0x00000c00" complete_cpuset="0x00000c00" nodeset="0x00000020" complete_nodeset="0x00000020"/>
    <object type="Core" os_index="10" cpuset="0x00000400" complete_cpuset="0x00000400" nodeset="0x00000020" complete_nodeset="0x00000020">
     <object type="PU" os_index="10" cpuset="0x00000400" complete_cpuset="0x00000400" nodeset="0x00000020" complete_nodeset="0x00000020"/>
    </object>
    <object type="Core" os_index="11" cpuset="0x00000800" complete_cpuset="0x00000800" nodeset="0x00000020" complete_nodeset="0x00000020">
     <object type="PU" os_index="11" cpuset="0x00000800" complete_cpuset="0x00000800" nodeset="0x00000020" complete_nodeset="0x00000020"/>
    </object>
    <object type="PCIDev" pci_busid="0000:b7:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1"/>
    <object type="PCIDev" pci_busid="0000:bd:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1"/>
   </object>
   <object type="Group" cpuset="0x00003000" complete_cpuset="0x00003000" nodeset="0x00000040" complete_nodeset="0x00000040" kind="10" subkind="0">
    <object type="NUMANode" os_index="6" cpuset="0x00003000" complete_cpuset="0x00003000" nodeset="0x00000040" complete_nodeset="0x00000040"/>
    <object type="Core" os_index="12" cpuset="0x00001000" complete_cpuset="0x00001000" nodeset="0x00000040" complete_nodeset="0x00000040">
     <object type="PU" os_index="12" cpuset="0x00001000" complete_cpuset="0x00001000" nodeset="0x00000040" complete_nodeset="0x00000040"/>
    </object>
    <object type="Core" os_index="13" cpuset="0x00002000" complete_cpuset="0x00002000" nodeset="0x00000040" complete_nodeset="0x00000040">
     <object type="PU" os_index="13" cpuset="0x00002000" complete_cpuset="0x00002000" nodeset="0x00000040" complete_nodeset="0x00000040"/>
    </object>
   </object>
   <object type="Group" cpuset="0x0000c000" complete_cpuset="0x0000c000" nodeset="0x00000080" complete_nodeset="0x00000080" kind="10" subkind="0">
    <object type="NUMANode" os_index="7" cpuset="0x0000c000" complete_cpuset="0x0000c000" nodeset="0x00000080" complete_nodeset="0x00000080"/>
    <object type="Core" os_index="14" cpuset="0x00004000" complete_cpuset="0x00004000" nodeset="0x00000080" complete_nodeset="0x00000080">
     <object type="PU" os_index="14" cpuset="0x00004000" complete_cpuset="0x00004000" nodeset="0x00000080" complete_nodeset="0x00000080"/>
    </object>
    <object type="Core" os_index="15" cpuset="0x00008000" complete_cpuset="0x00008000" nodeset="0x00000080" complete_nodeset="0x00000080">
     <object type="PU" os_index="15" cpuset="0x00008000" complete_cpuset="0x00008000" nodeset="0x00000080" complete_nodeset="0x00000080"/>
    </object>
    <object type="PCIDev" pci_busid="0000:87:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1"/>
    <object type="PCIDev" pci_busid="0000:90:00.0" pci_type="0302 [10de:20b0] [0000:0000] a1"/>
   </object>
  </object>
 </object>
</topology>
