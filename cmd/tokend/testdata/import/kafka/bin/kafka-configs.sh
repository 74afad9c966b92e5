#!/bin/sh
cat <<'END'
Warning: --zookeeper is deprecated and will be removed in a future version of Kafka.
Configs for user-principal 'both' are SCRAM-SHA-512=salt=YmU5N2Y3ZDdhMTFkYjZiNzBhMjc2OWU0MDQ=,stored_key=F8ZR+sxqMAtKpf482gtXI2S8ffI9chjw1PgIhDniV7XRcDegUwQ2kmzMJ6LuIf4Cj3x4R9DXZDf/skLCJSON0g==,server_key=KpagtIZ3EoiiSk/JHGZH511hMakrs2QIKr8iMJAnl4pce/xLFzA0hryyma/kHLp8BSe1YaDUg7ppmwks9iX16Q==,iterations=4096,SCRAM-SHA-256=salt=NjY3MzE0ZTE2YjAyMjQ2ODMzYzBjN2UyNDQ=,stored_key=fSXy3900lQ0mXcYwFBY3l+rMjx1I8vtWM5xP4Wc56zo=,server_key=S9zsCXo4Gkh17DvbSnW5kGAiJzYFFpQ8VOuCIp4TvKM=,iterations=4096
Configs for user-principal 'only-quota' are producer_byte_rate=1024
Configs for user-principal 'limited' are consumer_byte_rate=1024,SCRAM-SHA-512=salt=MjliMmQxYmJjNmI2YWMyYTUyMjNiMTllZDk=,stored_key=g8gYYaBy3fFEao0dNhQR7+uO1HwgGFYOBSgZRxb6/ab0dTTrF5ekZS194uxh0NNFY41ISdXuzHv4nSLvqy0/5w==,server_key=VxBBFjQfA2LL9xieP3ib1IiWyBCUa3cddAUG0uQq8hqK/y6YNhHm5KT2Qd4ncgaAruV/hJyxFsLYh/019eXKiA==,iterations=4096,producer_byte_rate=1024
END
