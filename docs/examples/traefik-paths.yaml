# traefik.yaml with a rule for each path. Use it instead of that file.
#   /public/...  open
#   /admin...    a token with the scope "admin"
#   the rest     any token

http:
  # These take every host. Next to other sites, start each rule with Host(`api.example.com`) &&
  routers:
    # Refuse a path that the service might read as a different one. Traefik
    # has already decoded all but the reserved characters. Also refuse an
    # upgrade to HTTP/2, which would carry requests that are not checked.
    tokend-ambiguous:
      priority: 40
      rule: '(PathRegexp(`(?i)//|/\.(\.|/|$)|[;\x5c\x00-\x1f]|%(2[5f]|3b)`) || HeaderRegexp(`Upgrade`, `(?i)h2`))'
      entryPoints: [web]
      middlewares: [tokend-refuse]
      service: noop@internal
    tokend-admin:
      priority: 30
      rule: 'PathRegexp(`(?i)^/admin`)'
      entryPoints: [web]
      middlewares: [tokend-cors, tokend-admin, tokend-drop-credential]
      service: tokend-guarded
    tokend-open:
      priority: 20
      rule: 'PathPrefix(`/public/`)'
      entryPoints: [web]
      middlewares: [tokend-cors, tokend-drop-identity, tokend-drop-credential]
      service: tokend-guarded
    tokend-rest:
      priority: 10
      rule: 'PathPrefix(`/`)'
      entryPoints: [web]
      middlewares: [tokend-cors, tokend, tokend-drop-credential]
      service: tokend-guarded

  middlewares:
    tokend-cors:
      headers:
        # CORS: the origins whose web pages may call the service.
        accessControlAllowOriginList: [https://app.example.invalid]
        accessControlAllowMethods: ["*"]
        accessControlAllowHeaders: [Authorization, "*"]
        addVaryHeader: true

    tokend:
      forwardAuth: &tokend
        # SCOPE: add &scope=deploy to require one. Issued tokens pass only if
        # you ask for a scope or for their prefix, as in &prefix=cust-
        address: http://127.0.0.1:9470/v1/auth?body=json
        # Replaces the client's own identity headers, whatever their punctuation. The limit
        # headers go to the service too, since Traefik cannot add them to its reply.
        authResponseHeadersRegex: (?i)^x[^a-z0-9](token|ratelimit)[^a-z0-9]
        headerField: X-Token-Id  # for the access log
        trustForwardHeader: false
        maxResponseBodySize: 4096
    tokend-admin:
      forwardAuth:
        <<: *tokend
        address: http://127.0.0.1:9470/v1/auth?body=json&scope=admin

    # On an open path nothing replaces the identity headers, so this lists every
    # spelling of them. An empty value removes a header.
    tokend-drop-identity:
      headers:
        customRequestHeaders:
          # {{$marks := splitList "" "-_.~!#$%&'*+^`|"}}{{range $a := $marks}}{{range $b := $marks}}
          X{{$a}}Token{{$b}}Id: ""
          X{{$a}}Token{{$b}}Scopes: ""
          X{{$a}}Token{{$b}}Owner: ""
          X{{$a}}Token{{$b}}Meta: ""
          X{{$a}}Token{{$b}}Expires: ""
          X{{$a}}Token{{$b}}Reason: ""
          X{{$a}}Token{{$b}}Paid: ""
          # {{end}}{{end}}

    # No client has this address.
    tokend-refuse:
      ipAllowList:
        sourceRange: [0.0.0.0/32]
        rejectStatusCode: 400

    tokend-drop-credential:
      headers:
        customRequestHeaders:
          X-Token-Expires: ""
          X-Api-Key: ""
          Authorization: ""  # LOGIN: remove, and add &header=X-Api-Key to each address

  services:
    tokend-guarded:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
