# Lets only requests with a token reach the service at 127.0.0.1:3000.
# A dynamic configuration, for the file provider and an entry point named "web".
# Run tokend with --listen 127.0.0.1:9470 --client-address-header X-Forwarded-For.
# The settings are marked SCOPE, CORS and LOGIN.

http:
  # This takes every host. Next to other sites, start the rule with Host(`api.example.com`) &&
  routers:
    tokend-guarded:
      # An upgrade to HTTP/2 would carry requests that are not checked.
      rule: 'PathPrefix(`/`) && !HeaderRegexp(`Upgrade`, `(?i)h2`)'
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
      forwardAuth:
        # SCOPE: add &scope=deploy to require one. Issued tokens pass only if
        # you ask for a scope or for their prefix, as in &prefix=cust-
        address: http://127.0.0.1:9470/v1/auth?body=json
        # Replaces the client's own identity headers, whatever their punctuation. The limit
        # headers go to the service too, since Traefik cannot add them to its reply.
        authResponseHeadersRegex: (?i)^x[^a-z0-9](token|ratelimit)[^a-z0-9]
        headerField: X-Token-Id  # for the access log
        trustForwardHeader: false
        maxResponseBodySize: 4096

    tokend-drop-credential:
      headers:
        customRequestHeaders:
          X-Token-Expires: ""
          X-Api-Key: ""
          Authorization: ""  # LOGIN: remove, and add &header=X-Api-Key at SCOPE

  services:
    tokend-guarded:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
