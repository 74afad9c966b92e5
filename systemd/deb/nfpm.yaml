# "make package" runs nfpm in a directory whose root/ holds a "make install".
name: tokend
arch: ${DEB_ARCH}
version: ${DEB_VERSION}
version_schema: none
section: admin
priority: optional
maintainer: ${DEB_MAINTAINER}
description: |
  daemon that verifies API token secrets
  tokend checks secrets against the hashes in one file and answers proxies,
  programs and mail servers over a unix socket.
depends:
  - systemd (>= 252)
contents:
  - src: root
    dst: /
    type: tree
scripts:
  postinstall: postinst
  preremove: prerm
  postremove: postrm
