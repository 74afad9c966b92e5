# Guards the service at 127.0.0.1:3000. A dynamic configuration, for Traefik's
# file provider and an entry point named "web". Traefik cannot dial a unix
# socket, so run tokend with --listen 127.0.0.1:9470.
#   /public/...  open
#   /admin...    a token with the scope "admin"
#   the rest     any token

http:
  routers:
    # Refuse a path that the service might read as a different one. Traefik
    # has already decoded all but the reserved characters.
    ambiguous:
      priority: 40
      rule: 'PathRegexp(`(?i)//|/\.(\.|/|$)|[;\x5c\x00-\x1f]|%(2[5f]|3b)`)'
      entryPoints: [web]
      middlewares: [refuse]
      service: noop@internal
    admin:
      priority: 30
      rule: 'PathRegexp(`(?i)^/admin`)'
      entryPoints: [web]
      middlewares: [drop-identity, admin-token, drop-credential]
      service: guarded
    open:
      priority: 20
      rule: 'PathPrefix(`/public/`)'
      entryPoints: [web]
      middlewares: [drop-identity, drop-credential]
      service: guarded
    rest:
      priority: 10
      rule: 'PathPrefix(`/`)'
      entryPoints: [web]
      middlewares: [drop-identity, any-token, drop-credential]
      service: guarded

  middlewares:
    any-token:
      forwardAuth:
        address: http://127.0.0.1:9470/v1/auth
        authResponseHeaders: [X-Token-Id, X-Token-Scopes]
        trustForwardHeader: false
    admin-token:
      forwardAuth:
        address: http://127.0.0.1:9470/v1/auth?scope=admin
        authResponseHeaders: [X-Token-Id, X-Token-Scopes]
        trustForwardHeader: false

    # An empty value removes a header. CGI and PHP read "_" and "." as "-".
    drop-identity:
      headers:
        customRequestHeaders:
          # {{range $a := list "-" "_" "."}}{{range $b := list "-" "_" "."}}
          X{{$a}}Token{{$b}}Id: ""
          X{{$a}}Token{{$b}}Scopes: ""
          X{{$a}}Token{{$b}}Expires: ""
          # {{end}}{{end}}
    drop-credential:
      headers:
        customRequestHeaders:
          Authorization: ""
          X-Api-Key: ""

    # No client has this address.
    refuse:
      ipAllowList:
        sourceRange: [0.0.0.0/32]
        rejectStatusCode: 400

  services:
    guarded:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
